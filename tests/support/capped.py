"""Unpacks or validates each folder in 600 MB and 20 s, and prints what became of it."""

import json
import resource
import sys
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources import archives, files
from lorafleet_adapters.sources.scratch import Scratch
from lorafleet_adapters.validation.validate import validate

resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
base = BaseDescription(**json.load(sys.stdin))
for folder in map(Path, sys.argv[1:]):
    try:
        if (folder / files.ARCHIVE).exists():
            archives.unpack(None, Scratch(folder), "it")
        else:
            validate(folder, base)
        print("accepted")
    except Refusal as refusal:
        print(refusal)
