"""Each family's autoencoder at its published size, in torch's usual layout and channels-last.

On CUDA it counts, so the null driver will do. A tensor of a convolution that is not channels-last
has to be converted, by torch or within cuDNN. On a CPU it gives the time of one thread.
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import mm
from mm import device
from mm.common.files import GIB
from mm.encoders.autoencoders.published import to_channels_last
from tests.cuda import null_driver


class Conversions(TorchDispatchMode):
    count = size = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.convolution.default:
            for tensor in (*args[:2], result):
                if not tensor.movedim(1, -1).is_contiguous():
                    self.count += 1
                    self.size += tensor.nbytes
        return result


def counts(work: Callable[[Tensor], Any], values: Tensor) -> str:
    torch.cuda.reset_peak_memory_stats()
    held, launches = torch.cuda.memory_allocated(), null_driver.count("launches")
    with Conversions() as conversions:
        work(values)
    return (
        f"{conversions.count} conversions of {conversions.size / GIB:.1f} GiB, "
        f"{null_driver.count('launches') - launches} launches, "
        f"peak {(torch.cuda.max_memory_allocated() - held) / GIB:.2f} GiB"
    )


def seconds(work: Callable[[Tensor], Any], values: Tensor) -> str:
    start = time.process_time()
    work(values)
    return f"{time.process_time() - start:.2f} s"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--shape", type=int, nargs=3, default=(17, 480, 832))
    arguments = parser.parse_args()
    here = device.select()
    torch.set_num_threads(1)
    measure, rounds = (counts, 1) if here.accelerator else (seconds, 3)
    for preset in arguments.presets:
        config = mm.load_config(preset, "from_pretrained=null").spec.ae
        usual = config.outline().to_empty(device=here.torch_device)
        for tensor in (*usual.parameters(), *usual.buffers()):
            tensor.uniform_(-0.03, 0.03)
        last = copy.deepcopy(usual)
        to_channels_last(last)
        latent_shape = (config.latent_channels, *config.latent_shape(arguments.shape))
        for method, shape in (("encode", (3, *arguments.shape)), ("decode", latent_shape)):
            values = here.upload(torch.randn(shape))
            for name, ae in [("usual", usual), ("channels-last", last)] * rounds:
                print(f"{preset}, {method}, {name}: {measure(getattr(ae, method), values)}")


if __name__ == "__main__":
    main()
