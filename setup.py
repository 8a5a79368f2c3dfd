"""The three libraries are packaged below radixspec/ from their real folders, so a clone needs no symbolic links."""

from setuptools import find_packages, setup

LIBRARIES = ("models", "invariants", "differential")
inner = [name for library in LIBRARIES for name in find_packages(include=[library, f"{library}.*"])]
setup(
    packages=sorted({*find_packages(include=["radixspec", "radixspec.*"]), *(f"radixspec.{name}" for name in inner)}),
    package_dir={"radixspec": "radixspec"} | {f"radixspec.{library}": library for library in LIBRARIES},
)
