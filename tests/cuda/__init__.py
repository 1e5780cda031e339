"""Builds the stand-ins for NVIDIA's libraries. gpu.h says what they do."""

import importlib.util
import mmap
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
PROVIDER = (
    Path(importlib.util.find_spec("onnxruntime").origin).with_name("capi")
    / "libonnxruntime_providers_cuda.so"
)
LIBRARIES = {
    "libcuda.so.1": ["gpu.c", "driver.c"],
    "libcudart.so.13": ["runtime.c"],
    "libcublas.so.13": [],
    "libcublasLt.so.13": [],
    "libcurand.so.10": [],
    "libcudnn.so.9": ["dnn.c"],
}


def build_libraries(folder):
    """Whatever else the provider links to or looks up is logged, and succeeds."""
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True)
    wanted = [
        (name, home or "libcuda.so.1") for name, home in re.findall(r"U (_*cu\w+)@?(\S*)", imports)
    ]
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        wanted += {
            (name.decode(), "libcudnn.so.9")
            for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", content)
        }
    for library, sources in LIBRARIES.items():
        rest = ["void note(const char *, ...);"]
        for name in (name for name, home in wanted if home == library):
            handle = "*made = (void *)note;" * ("Create" in name)
            rest += [
                f'__attribute__((weak)) int {name}(void **made) {{ note("{name}"); {handle} return 0; }}'
            ]
        (folder / "rest.c").write_text("\n".join(rest))
        (folder / "versions").write_text(f"{library} {{ global: *; }};")
        driver = [] if library == "libcuda.so.1" else ["libcuda.so.1"]
        command = (
            "gcc",
            "-Wall",
            "-Werror",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library},--version-script=versions",
        )
        subprocess.run(
            [*command, "rest.c", *(HERE / s for s in sources), *driver, "-o", library],
            cwd=folder,
            check=True,
        )
