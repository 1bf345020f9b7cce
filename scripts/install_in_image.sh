#!/bin/sh
# Installs lorafleet into the environment $1, which has its torch, for the image $2: cpu or cuda.
set -eu
python="$1/bin/python"
"$python" -m pip install --quiet --no-cache-dir .
# The native kernels are optional for pip, but an image without them is a broken one.
"$python" -P -c "import lorafleet_kernels.cpu._portable"
"$python" -m pip uninstall --quiet --yes uv
if [ "$2" = cpu ]; then
    "$python" -m pip uninstall --quiet --yes triton
else
    "$python" -P -c "import torch; assert torch.version.cuda, 'TORCH_BUILD is no CUDA build'"
fi
