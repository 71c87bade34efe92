#!/usr/bin/env bash
# Save four photos from scikit-image's wheel, at 224 x 224, as FOLDER/photos.npz.
set -euo pipefail
folder=$1
[ -f "$folder/photos.npz" ] && exit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m pip install -q --no-deps --no-compile --target "$work" \
    scikit-image==0.26.0 pillow==13.0.0 numpy==2.4.6
mkdir -p "$folder"
PYTHONPATH=$work python3 - "$work/skimage/data" "$folder/photos.npz" <<'PYTHON'
import sys

import numpy as np
from PIL import Image

names = ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg")
photos = [Image.open(f"{sys.argv[1]}/{name}").convert("RGB").resize((224, 224)) for name in names]
np.savez(sys.argv[2], photos=np.stack(photos))
PYTHON
