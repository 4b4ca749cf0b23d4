"""Installs the build once, outside the checkout."""

import pytest
from tools import BUILD, cached, output


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """It is moved, so that nothing can lean on where it was installed."""
    scratch = tmp_path_factory.mktemp("install")
    output("cmake", "--install", BUILD, "--prefix", scratch / "first")
    return (scratch / "first").rename(scratch / "moved here")


@pytest.fixture(scope="session")
def libdir(prefix):
    return prefix / cached("CMAKE_INSTALL_LIBDIR")


@pytest.fixture(scope="session")
def include(prefix):
    return prefix / cached("CMAKE_INSTALL_INCLUDEDIR")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MILLRACE_CACHE", str(tmp_path / "cache"))
