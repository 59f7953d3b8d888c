"""metasched behind other libraries' interfaces.

session        `InferenceSession`, as in ONNX Runtime
onnx_backend   the standard's interface, on top of that
dynamo         the back end of `torch.compile`
graphs         one of its graphs; boundary, freezing and callers serve that
report         `explain`
builds         what all of them share: a model's artifact, from the cache or newly built
cache          the folders that hold those
"""

METASCHED_API = 1
