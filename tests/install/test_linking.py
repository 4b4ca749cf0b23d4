"""Programs and stages, built outside the checkout against a prefix that has been moved."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from tools import BUILD, CHECKOUT, HERE, cached, dynamic, host_headers, output

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
LINES = "alpha\nbeta\n"


def configure(source, *settings):
    generator = ["-G", cached("CMAKE_GENERATOR")]
    return output("cmake", "-S", source, "-B", "build", *generator, *settings)


def project(*lines, languages="C"):
    shutil.copytree(HERE / "consumer", "source")
    start = ["cmake_minimum_required(VERSION 3.22)", f"project(small LANGUAGES {languages})"]
    Path("source/CMakeLists.txt").write_text("\n".join([*start, *lines]))
    return "source"


def is_shared(program):
    return "libmillrace.so.0" in dynamic(program, "NEEDED")


def through_module(prefix, *flags):
    stage = "custom:build/stamp.so"
    return output(prefix / "bin/millrace", "run", *flags, "--stage", stage, text=LINES)


def test_cmake_links_both_libraries_and_stages(prefix):
    source = shutil.copytree(HERE / "consumer", "source")
    configure(source, f"-DCMAKE_PREFIX_PATH={prefix}", "-DMILLRACE_CUDA=OFF")
    output("cmake", "--build", "build")
    assert output("build/shared", text=LINES) == "#1a\n#1b\n"
    assert output("build/static", text=LINES) == "!2a\n!2b\n"
    assert is_shared("build/shared") and not is_shared("build/static")
    assert through_module(prefix, "--backend", "cpu") == "#3a\n#3b\n"
    output("build/attach")


def lower_version(header, name):
    """Returns what the library should say of code that is compiled with the changed header."""
    text = header.read_text()
    [version] = map(int, re.findall(rf"#define {name} (\d+)", text))
    header.write_text(text.replace(f"#define {name} {version}", f"#define {name} {version - 1}"))
    return rf"compiled for layout {version - 1}, and Millrace \S+ has layout {version}; rebuild it"


def test_stages_and_clients_of_the_layout_before_are_refused(prefix, libdir, include):
    older = shutil.copytree(prefix, Path("older").absolute(), symlinks=True)
    of_stage = lower_version(older / "share/millrace/kernels/layout.h", "MR_LAYOUT_VERSION")
    header = older / include.relative_to(prefix) / "millrace/millrace.h"
    of_client = lower_version(header, "MR_MAILBOX_LAYOUT")
    source = shutil.copytree(HERE / "consumer", "source")
    configure(source, f"-DCMAKE_PREFIX_PATH={older}", "-DMILLRACE_CUDA=OFF")
    output("cmake", "--build", "build", "--target", "stamp", "shared", "attach")
    upgraded = {"LD_LIBRARY_PATH": str(libdir)}
    with pytest.raises(AssertionError, match=f"the stage was {of_stage}"):
        through_module(prefix)
    with pytest.raises(AssertionError, match=f"the stage was {of_stage}"):
        output("build/shared", text=LINES, env=upgraded)
    with pytest.raises(AssertionError, match=f"the client was {of_client}"):
        output("build/attach", env=upgraded)


def test_the_stage_functions_work_alone_and_with_the_builds_toolkit(prefix):
    source = project(
        f'include("{prefix}/share/millrace/cmake/MillraceStage.cmake")',
        "millrace_add_stage_module(stamp stamp.c DEFINES STAMP=4 SHOUT INCLUDES headers)",
    )
    oldest = cached("MILLRACE_ARCHITECTURES").split(";")[0]
    has_nvcc = bool(cached("MILLRACE_NVCC"))
    configure(source, f"-DMILLRACE_CUDA={has_nvcc}", f"-DMILLRACE_ARCHITECTURES={oldest}")
    output("cmake", "--build", "build")
    assert through_module(prefix) == "!4a\n!4b\n"
    assert Path("build/mr_module_stamp.fatbin").exists() == has_nvcc


def test_a_host_compiler_that_the_toolkit_rejects_stops_the_configuration(prefix):
    if not cached("MILLRACE_NVCC"):
        pytest.skip("there is no CUDA toolkit")
    source = project(
        f'include("{prefix}/share/millrace/cmake/MillraceStage.cmake")',
        "millrace_add_stage_module(stamp stamp.c)",
    )
    future = Path("g++").absolute()
    future.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    future.chmod(0o755)
    with pytest.raises(AssertionError, match=r"(?s)-DMILLRACE_CUDA=OFF.*unsupported GNU version"):
        configure(source, f"-DCMAKE_CUDA_HOST_COMPILER={future}")


def test_a_parent_project_gets_the_same_targets_and_functions(prefix):
    """Only the stage is built: generating is enough to resolve the library's targets."""
    source = shutil.copytree(HERE / "consumer", "source")
    configure(source, f"-DMILLRACE_SOURCE={CHECKOUT}", "-DMILLRACE_CUDA=OFF")
    output("cmake", "--build", "build", "--target", "stamp")
    assert through_module(prefix, "--backend", "cpu") == "#3a\n#3b\n"
    assert "CMAKE_BUILD_TYPE:STRING=\n" in Path("build/CMakeCache.txt").read_text()


def test_cmake_refuses_a_release_that_is_too_old(libdir):
    source = project("find_package(millrace 99 REQUIRED)", languages="NONE")
    with pytest.raises(AssertionError, match=rf"version: {cached('CMAKE_PROJECT_VERSION')}"):
        configure(source, f"-Dmillrace_DIR={libdir}/cmake/millrace")


@pytest.mark.parametrize("is_static", [False, True])
def test_pkg_config_links_a_program(libdir, is_static):
    query = ["pkg-config", "--cflags", "--libs", "millrace", *["--static"] * is_static]
    flags = output(*query, env={"PKG_CONFIG_LIBDIR": f"{libdir}/pkgconfig"})
    if is_static:
        flags = flags.replace("-lmillrace", "-l:libmillrace.a")
    source = shutil.copy(CHECKOUT / "examples/embed.c", ".")
    output("cc", "-std=c11", *STRICT, source, *shlex.split(flags), f"-Wl,-rpath,{libdir}")
    Path("patterns.txt").write_text("ERROR\nWARN\n")
    assert output("./a.out") == "ERROR disk on fire\nWARN too warm\n"
    assert is_shared("a.out") != is_static


@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11"])
def test_the_host_headers_are_strict_c_and_cxx_with_no_cuda(include, libdir, compiler):
    for header in host_headers(include):
        text = f"#include <millrace/{header.name}>\nint main(void) {{ return !mr_version(); }}\n"
        flags = [*STRICT, f"-I{include}", f"-L{libdir}", "-MD", "-MF", "read"]
        output(*compiler.split(), *flags, "-", "-lmillrace", text=text)
        assert not re.search(r"/cuda\w*(\.h|/)", Path("read").read_text())


def test_no_installed_file_leads_back_to_the_build(prefix, libdir):
    for path in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(CHECKOUT) not in path.read_text() and str(BUILD) not in path.read_text(), path
    assert dynamic(libdir / "libmillrace.so", "R(?:UN)?PATH") == []
    [path] = dynamic(prefix / "bin/millrace", "R(?:UN)?PATH")
    assert Path(path.replace("$ORIGIN", f"{prefix}/bin")).resolve() == libdir.resolve()


def test_the_python_package_is_left_out(prefix):
    assert {path.name for path in prefix.iterdir()} - {"lib64"} == {
        "bin",
        "include",
        "lib",
        "share",
    }
    assert all("examples" in path.parts for path in prefix.rglob("*.py"))
