"""The table of what each log line means. docs/contributing.md says how to add a rule."""

from .compiling import HEADERS_AND_LIBRARIES, TOOLCHAIN
from .loading import LOADING, RUNNING
from .others import OTHER_BINARIES, OTHER_BUILDS
from .own import OWN_ERRORS
from .signs import INSTALLS, SIGNS
from .surroundings import SURROUNDINGS
from .suspects import SUSPECTS
from .symptoms import NOISE, SYMPTOMS
from .versions import VERSIONS

# Findings are reported in this order, which is that of cause and effect. The log's own order proves
# nothing: ranks interleave, and standard output is flushed after standard error.
RULES = (
    *OWN_ERRORS,
    *OTHER_BUILDS,
    *TOOLCHAIN,
    *HEADERS_AND_LIBRARIES,
    *SURROUNDINGS,
    *LOADING,
    *RUNNING,
    *OTHER_BINARIES,
    *SUSPECTS,
    *SYMPTOMS,
    *NOISE,
    *SIGNS,
    *INSTALLS,
    *VERSIONS,
)
