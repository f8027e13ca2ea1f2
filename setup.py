"""The pip build. colcon uses CMakeLists.txt instead, which also builds the messages."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup


def read_requirements(name):
    """Return the requirement specifiers in requirements/`name`.txt, without comments."""
    lines = Path(f"requirements/{name}.txt").read_text().splitlines()
    return [text for line in lines if (text := line.partition("#")[0].strip())]


package = ElementTree.parse("package.xml")
setup(
    name="misfit_ros",
    version=package.findtext("version"),
    description=package.findtext("description"),
    maintainer=package.findtext("maintainer"),
    license=package.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=["misfit_ros*"]),
    package_data={"": ["*.xml", "*.html", "*.j2", "*.css", "*.js", "templates/*", "shipped/*.safetensors"]},
    data_files=[
        (f"share/misfit_ros/{directory}", [str(path) for path in directory.iterdir() if path.is_file()])
        for directory in Path("config").glob("**/")
    ],
    install_requires=read_requirements("core"),
    extras_require={
        name: read_requirements(name) for name in ("cuda", "train", "report", "terrain", "tak", "mavlink", "ros")
    },
    entry_points={"console_scripts": ["misfit = misfit_ros.cli.main:main"]},
)
