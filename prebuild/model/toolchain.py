"""Which files belong to a toolchain. They are provenance, as its compiler is, so a node need not have the same ones.

A name that these tables lack is taken for one of the extension's own files, which at worst makes a node miss. A name
too many lets a change go unnoticed, so each table holds only in the places where a toolchain keeps such files.
"""

from __future__ import annotations

import re

# These are the places where a compiler looks by itself. An extension's inputs name them.
SYSTEM, LOCAL, LIBRARIES, CUDA, PYTHON = "$system", "$local", "$libraries", "$cuda", "$python"
SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")

# The headers of glibc and the kernel, and the part of Python's that Debian keeps among them.
_C_LIBRARY = r"""
    (a\.out|aio|aliases|alloca|ar|argp|argz|assert|byteswap|complex|cpio|crypt|ctype|dirent|dlfcn|elf|endian|envz|err
    |errno|error|execinfo|fcntl|features|features-time64|fenv|fmtmsg|fnmatch|fpu_control|fstab|fts|ftw|gconv|getopt
    |glob|gnu-versions|grp|gshadow|iconv|ieee754|ifaddrs|inttypes|langinfo|lastlog|libgen|libintl|libio|_G_config
    |limits|link|locale|malloc|math|mcheck|memory|mntent|monetary|mqueue|netdb|nl_types|nss|obstack|paths|poll|printf
    |pthread|pty|pwd|regex|resolv|sched|search|semaphore|setjmp|shadow|signal|spawn|stdbit|stdc-predef|stdint|stdio
    |stdio_ext|stdlib|string|strings|syscall|sysexits|syslog|tar|termio|termios|tgmath|threads|time|uchar|ucontext
    |ulimit|unistd|utime|utmp|utmpx|values|wait|wchar|wctype|wordexp|xlocale)\.h
    | (arpa|asm|asm-generic|bits|gnu|linux|net|netinet|netpacket|sys|(\w+-linux-gnu/)?python3\.\w+)/.*
"""
_CUDA_HEADERS = r"""
    (builtin_types|channel_descriptor|common_functions|cooperative_groups|cuComplex|cuda|cuda\w*Typedefs|cudaProfiler
    |cuda_(awbarrier\w*|bf16|device_runtime_api|fp\d+|occupancy|pipeline\w*|profiler_api|runtime|runtime_api|stdint)
    |cuda_(surface|texture)_types|cudart_platform|cu(blas|fft|file|rand|solver|sparse)\w*|fatbinary_section
    |device_(\w*functions|launch_parameters|types)|driver_(functions|types)|host_(config|defines)|library_types
    |math_(constants|functions)|mma|nvml|nvrtc|nvToolsExt\w*|sm_\d+_\w+|(surface|texture|vector)_(\w*functions|types))
    \.h(pp)?
    | (cccl|cooperative_groups|crt|cub|cuda|nv|nvtx3|thrust)(/.*)? | nvfunctional
"""
_PYTHON_HEADERS = r"[^/]*\.h|(cpython|internal)/.*"
_CUDA_LIBRARIES = r"cuda|cudart|cublas|cublasLt|cudnn|cufft|cufile|curand|cusolver|cusparse|nccl|nvrtc|nvToolsExt"
_LIBRARIES = rf"""
    lib(c|m|mvec|dl|rt|pthread|util|gcc|gcc_s|gcc_eh|gomp|atomic|stdc\+\+|stdc\+\+fs|cudadevrt|{_CUDA_LIBRARIES})
    (_nonshared|_static)?\.(a|so[.\d]*) | \w*crt\w*\.o
"""


def is_c_library_header(name: str) -> bool:
    return bool(re.fullmatch(_C_LIBRARY, name, re.VERBOSE))


def is_cuda_header(name: str) -> bool:
    """Tell whether a header or a folder of headers has the name of one of the toolkit's."""
    return bool(re.fullmatch(_CUDA_HEADERS, name, re.VERBOSE))


def is_python_header(name: str) -> bool:
    return bool(re.fullmatch(_PYTHON_HEADERS, name))


def is_cuda_library(name: str) -> bool:
    """`name` is what follows `-l`."""
    return bool(re.fullmatch(_CUDA_LIBRARIES, name))


def is_toolchain_library(filename: str) -> bool:
    """Tell whether a file is one of the compiler's or CUDA's libraries, which a node has to have by soname alone."""
    return bool(re.fullmatch(_LIBRARIES, filename, re.VERBOSE))
