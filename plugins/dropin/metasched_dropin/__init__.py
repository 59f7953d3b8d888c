"""metasched behind other libraries' interfaces.

session        `InferenceSession`, as in ONNX Runtime
options        which of ONNX Runtime's options compiled code honours
binding        `IOBinding`, and in `values`, `OrtValue`
content        what a model's files held when it was opened; `onnx_source` keeps it in the cache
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
