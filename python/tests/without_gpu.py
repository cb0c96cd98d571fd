"""What the installed package must do on any machine, even without PyTorch."""

import dataclasses
import re
import sys
import unittest
from pathlib import Path
from unittest import mock

import streamalloc.torch
from streamalloc import _library

HEADER = (Path(__file__).resolve().parents[2] / "include/streamalloc.h").read_text()


class Package(unittest.TestCase):
    def test_the_counters_are_the_headers(self) -> None:
        fields = HEADER.split("struct streamalloc_stats {")[1].split("}")[0]
        names = ", ".join(re.findall(r"uint64_t ([^;]+);", fields)).split(", ")
        self.assertEqual([field.name for field in dataclasses.fields(_library.Stats)], names)

    def test_a_device_that_was_never_used_is_empty(self) -> None:
        self.assertEqual((_library.stats(0), _library.blocks(0)), (_library.Stats(), []))

    def test_the_library_has_every_hook(self) -> None:
        self.assertTrue(all(map(_library.address_of, streamalloc.torch._HOOKS.values())))

    def test_the_pair_without_hooks_fails_to_load(self) -> None:
        self.assertRaises(AttributeError, _library.address_of, "streamalloc_torch_alloc")

    def test_installing_without_a_gpu_or_too_late_names_the_cause(self) -> None:
        for has_gpu, cause in ((False, "needs a GPU"), (True, "too late")):
            torch = mock.Mock()
            torch.cuda.is_available.return_value = has_gpu
            torch.cuda.is_initialized.return_value = True
            with mock.patch.dict(sys.modules, torch=torch):
                self.assertRaisesRegex(RuntimeError, cause, streamalloc.torch.install)


if __name__ == "__main__":
    unittest.main()
