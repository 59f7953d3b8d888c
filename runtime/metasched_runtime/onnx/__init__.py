"""Artifacts behind ONNX Runtime's interface. That package is imported only where a caller uses it.

session    `InferenceSession`. The tuner's adds building, and falling back to ONNX Runtime
interface  what a session says of its model
options    which of ONNX Runtime's options compiled code honours
binding    `IOBinding`, and in `values`, `OrtValue`
content    what a model's files hold
patching   `patch_onnxruntime`
"""
