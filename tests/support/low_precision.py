"""Small models and optimizers from torchao. It is imported only on use, since that takes seconds."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LOW_BIT = ("AdamW8bit", "AdamW4bit", "AdamWFp8")


class Branches(nn.ModuleList):
    """Linear layers side by side, each with inputs of its own."""

    def forward(self):
        device = self[0].weight.device
        return sum(layer(torch.randn(16, layer.in_features, device=device)).square().mean() for layer in self)


def float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda layer, _: layer.out_features % 16 == 0)


def int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def int8_training(model):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model, int8_weight_only_quantized_training())


def build(init, optimizer=None, convert=None, shapes=((64, 128),), *, is_sharded=False, device="cpu"):
    """A model with weights of these shapes, and torch's AdamW or the named one of torchao's."""
    import torchao.optim

    torch.manual_seed(init)
    model = Branches(nn.Linear(columns, rows, device=device) for rows, columns in shapes)
    if convert:
        convert(model)
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    cls = getattr(torchao.optim, optimizer) if optimizer else torch.optim.AdamW
    return {"model": model, "optim": cls(model.parameters(), lr=0.01)}


def train(state, step):
    torch.manual_seed(step)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile each step.
        state["model"]().backward()
        state["optim"].step()
    state["optim"].zero_grad()


def dequantized_moments(state):
    """This rank's rows of each moment, by torchao's own conversion."""
    moments = []
    for parameter in state["model"].parameters():
        for key in ("exp_avg", "exp_avg_sq"):
            moment = state["optim"].state[parameter][key]
            local = moment.to_local() if hasattr(moment, "to_local") else moment
            moments.append(local.clone() if type(local) is torch.Tensor else local.dequantize())
    return moments
