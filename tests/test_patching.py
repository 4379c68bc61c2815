"""Every patch of a library goes through `patching.py`, which gives its reason."""

import re
from pathlib import Path

from moe_train import patching

PACKAGE = Path(patching.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
    if path.name != "patching.py"
}


def test_the_modules_that_patch_are_the_listed_ones():
    users = {name for name, source in SOURCES.items() if "from moe_train.patching" in source}
    assert users == set(re.findall(r"^- (\S+\.py):", patching.__doc__, re.MULTILINE))


def test_no_module_patches_by_hand():
    signs = r"__class__ =|\.forward =|getsource|inspect\.stack|_getframe|vars\(\w+\)\.update"
    assert [name for name, source in SOURCES.items() if re.search(signs, source)] == []
