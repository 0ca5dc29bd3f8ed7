"""The compiled kernels. One that cannot be built is left out, and the install goes on; see shardmr/native."""

from glob import glob

from setuptools import Extension, setup


def kernel(name, sources, **settings):
    paths = [f"shardmr/native/{source}" for source in sources]
    flags = ["-O3", "-fvisibility=hidden"]
    return Extension(f"shardmr.native.{name}", paths, extra_compile_args=flags, optional=True, **settings)


setup(
    ext_modules=[
        kernel(
            "_image",
            ["image.c", "huffman.c", "resample.c"],
            libraries=["jpeg", "m"],
            depends=glob("shardmr/native/*.h"),
        ),
        kernel("_tar", ["tar.c"]),
        kernel("_fit", ["fit.c"]),
        kernel("_copy", ["copy.c"]),
        kernel("_words", ["words.c"]),
    ]
)
