"""`export`: a model with its preprocessing and sliding-window inference, as one ONNX file."""

import os

# ONNX Runtime reads this when it initializes. By default it sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
