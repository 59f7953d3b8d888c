"""Reading ONNX files. Only `ops` can be imported without the packages for ONNX."""
