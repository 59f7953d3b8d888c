"""metasched behind other libraries' interfaces.

session        `InferenceSession`, as in ONNX Runtime: the runtime's, with building and falling back
onnx_files     its model as the cache knows it; `archive` is the copy that is kept there
patching       `patch_onnxruntime`
onnx_backend   the standard's interface, on top of a session
dynamo         the back end of `torch.compile`
rolling/       its Python loops become scans; recomputing and saving decide what gradients keep
graphs         one of its graphs; boundary, devices, freezing and callers serve that
report         `explain`
builds         what all of them share: a model's artifact, from the cache or newly built
cache          the folders that hold those
forks          what a fork during a build leaves behind
"""

METASCHED_API = 1
