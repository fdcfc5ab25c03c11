"""Divide one image of each ImageNet class: a quarter to calibrate on, and the rest to score."""

import argparse
import shutil
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("classes", type=Path, help="the folder that holds a folder for each WNID")
parser.add_argument("root", type=Path, help="a new folder, for data.root")
arguments = parser.parse_args()
for number, folder in enumerate(sorted(arguments.classes.glob("n*/"))):
    shutil.copytree(folder, arguments.root / ("val" if number % 4 else "train") / folder.name)
