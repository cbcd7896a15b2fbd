"""The values in a state that are neither dense tensors nor stateful objects.

To support a new type, add it where its kind belongs:

- A plain value that needs torch: a `ValueType` in `value_types.VALUE_CODEC`.
- A plain value that needs no torch: a `ValueType` in `PLAIN_TYPES`, in format/value_types.py.
- A random generator: a `ValueType` in `randomness.GENERATOR_VALUE_TYPES`, and a case in `randomness.copy_generator`.
- A kind of class of the user's own: a kind in format/typed.py, and its cases in `typed.py`.
- A container that may hold tensors: its type in `container_types`, and its builder in `containers.CONSTRUCTORS`.

A restored value replaces the live one. If the live object must be filled in place instead, add a case to `refill`.
Earlier releases cannot read a new type, so it also needs a new `FORMAT` in format/envelope.py.
A torch export writes it as a string, unless `_loadable` in convert/exporters/torch_file.py has a better form.
"""
