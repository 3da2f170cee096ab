"""The GPUs that the project is meant for, described so that XLA can compile for them where there is none."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.experimental import topologies


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU's specification. The figures are NVIDIA's, for the SXM form with 80 GB."""

    generation: int  # This is the major number of its compute capability.
    multiprocessors: int
    float32_units: int  # Each multiprocessor has this many.
    shared_kib: int  # Each multiprocessor has this much shared memory.
    cache_mib: int
    gigahertz: float
    bytes_per_second: int
    peak_tflops: int  # This is the peak for dense bfloat16 products.

    def devices(self, count: int) -> Sequence[jax.Device]:
        """Returns devices of one node that can be compiled for, but cannot run anything. It needs JAX's CUDA plugin."""
        features = "feature_extension: ACCELERATED_FEATURES" * (self.generation >= 9)
        description = f"""
            platform_name: "CUDA"
            dnn_version_info {{ major: 9 minor: 10 }}
            runtime_version {{ major: 13 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.generation} {features} }}
                core_count: {self.multiprocessors} fpus_per_core: {self.float32_units} clock_rate_ghz: {self.gigahertz}
                shared_memory_per_core: {self.shared_kib * 1024}
                shared_memory_per_block_optin: {(self.shared_kib - 1) * 1024} shared_memory_per_block: {48 * 1024}
                l2_cache_size: {self.cache_mib * 2**20}
                memory_bandwidth: {self.bytes_per_second} device_memory_size: {80 * 10**9}
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""
        return topologies.get_topology_desc("node", "cuda", target_config=description, topology=f"1x1x{count}").devices


CARDS = {
    "A100": Card(8, 108, 64, 164, 40, 1.41, 2039 * 10**9, 312),
    "H100": Card(9, 132, 128, 228, 50, 1.98, 3352 * 10**9, 989),
}


def peak_tflops(device_kind: str) -> int | None:
    """Returns the bfloat16 peak of a device that JAX names, or None if it is unknown. An H200 counts as an H100."""
    is_slower_form = "H" in device_kind and any(form in device_kind for form in ("PCIe", "NVL"))
    peaks = (card.peak_tflops for name, card in CARDS.items() if name in device_kind.replace("H200", "H100"))
    return None if is_slower_form else next(peaks, None)
