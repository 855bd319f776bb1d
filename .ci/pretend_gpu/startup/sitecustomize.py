"""Python runs this as it starts. It installs the pretend GPUs as soon as torch is imported."""

import importlib.machinery
import importlib.util
import os
import sys


class Finder:
    def find_spec(self, name, path, target=None):
        if name == "funcol._cuda":
            emulation = os.path.join(os.environ["PRETEND_GPU"], "_cuda.so")
            return importlib.util.spec_from_file_location(name, emulation)
        if name == "torch" and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = Loader(name, spec.origin)
            return spec
        return None


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        for part in ("runtime", "kernels", "attention", "nccl"):
            importlib.import_module(f"pretend_gpu.{part}").install()


sys.meta_path.insert(0, Finder())
