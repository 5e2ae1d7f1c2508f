"""What an artifact is and which one a node should load. Nothing here does I/O.

Values are named tuples, not dataclasses: every rank imports them, and they are several times cheaper
to define.
"""

HOOK_PROJECT = "dsprebuild"
HOOK_FILE = "dsprebuild_hook.pth"
