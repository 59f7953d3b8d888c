"""From a function to a loaded model, by way of a .pt2 file."""

import torch

import metasched


def module(forward, **members):
    """Tensors become buffers."""
    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            made.register_buffer(name, member)
        else:
            setattr(made, name, member)
    return made


def loaded(folder, net, *args, dynamic_shapes=None, **settings):
    exported = torch.export.export(net, args, dynamic_shapes=dynamic_shapes)
    torch.export.save(exported, folder / "net.pt2")
    metasched.build(folder / "net.pt2", output=folder / "out", fallback=False, **settings)
    return metasched.load(folder / "out")
