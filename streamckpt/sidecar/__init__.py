"""The trainer's end of the sidecar, and the protocol between the two. The other end is `streamckpt_daemon`."""
