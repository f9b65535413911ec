"""A compiled model as a library for C programs."""

import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.onnx_cases import unscheduled
from sketchtune import Error
from tests.models.graphs import Built, attention, encoder, on_sampled_schedules


def run_c(folder, header, body, objects, given=b""):
    """Compile a `main` with this body, run it with no environment, and return what it writes."""
    (folder / "main.c").write_text(f'#include <stdio.h>\n#include "{header}"\nint main(void) {{ {body} return 0; }}')
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-lm", "-pthread", "-Wl,--fatal-warnings"
    subprocess.run(["cc", "main.c", *objects, *flags, "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], input=given, stdout=subprocess.PIPE, check=True, env={}).stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def compiled(built):
    return on_sampled_schedules(built.model)


@pytest.mark.parametrize("suffix", [".so", ".o"])
def test_a_c_program_gets_the_same_bits_and_learns_of_a_bad_index(built, compiled, tmp_path, suffix):
    if suffix == ".o":
        compiled.save(tmp_path / "encoder.st")
        compiled = sketchtune.load(tmp_path / "encoder.st")
    code, header = compiled.export(tmp_path / f"encoder{suffix}")
    assert "int encoder(const int64_t *ids_, const int64_t *mask_, float *y_);" in header.read_text()
    body = """
        int64_t in[2][8]; float y[8 * 16];
        if (fread(in, sizeof in, 1, stdin) != 1 || encoder(in[0], in[1], y)) return 1;
        fwrite(y, sizeof y, 1, stdout);
        in[0][3] = 5;
        if (encoder(in[0], in[1], y) != 3) return 2;
    """
    inputs = built.inputs()
    found = run_c(tmp_path, header.name, body, [code], b"".join(array.tobytes() for array in inputs.values()))
    assert_array_equal(np.frombuffer(found, "float32"), compiled(inputs)["y"].ravel())


def test_a_c_program_passes_sizes_and_asks_for_the_shapes_of_the_outputs(tmp_path):
    built = attention(tmp_path)
    code, header = (compiled := unscheduled(built.model)).export(tmp_path / "attend.so")
    assert "length_: dimension 1 of ids_, 1 to 40" in header.read_text()
    assert "y_: output, float32[batch_, length_, 16]" in header.read_text()
    body = """
        int64_t ids[3 * 7], y_shape[3], halved_shape[3]; float mask[3 * 7], y[3 * 7 * 16], halved[3 * 4 * 16];
        if (fread(ids, sizeof ids, 1, stdin) != 1 || fread(mask, sizeof mask, 1, stdin) != 1) return 1;
        if (attend_shapes(y_shape, halved_shape, 3, 7) || y_shape[1] != 7 || halved_shape[1] != 4) return 2;
        if (attend(ids, mask, y, halved, 1, 2) || attend(ids, mask, y, halved, 3, 7)) return 3;
        if (attend(ids, mask, y, halved, 3, 41) != 4 || attend(ids, mask, y, halved, 0, 7) != 4) return 4;
        if (attend_shapes(y_shape, halved_shape, -1, 7) != 4) return 5;
        fwrite(halved, sizeof halved, 1, stdout);
    """
    inputs = built.inputs(batch=3, length=7)
    found = run_c(tmp_path, header.name, body, [code], b"".join(array.tobytes() for array in inputs.values()))
    assert_array_equal(np.frombuffer(found, "float32"), compiled(inputs)["halved"].ravel())


def test_a_size_with_a_step_is_passed_as_the_extent_itself(tmp_path):
    built = Built(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }", shapes={"n": range(4, 13, 4)})
    code, header = unscheduled(built.model).export(tmp_path / "negate.o")
    assert "dimension 0 of x_, 4 to 12 in steps of 4" in header.read_text()
    body = """
        float x[12] = {[7] = 3}, y[12] = {0};
        int refused = negate(x, y, 6), ran = negate(x, y, 8);
        printf("%d %d %g %g", refused, ran, y[7], y[8]);
    """
    assert run_c(tmp_path, header.name, body, [code]) == b"4 0 -3 0"


def test_two_models_link_into_one_program_and_fill_outputs_that_only_reshape(compiled, tmp_path):
    text = "g (float[2, 3] x) => (float[1, 6] flat, float[2, 3] y) { flat = Flatten<axis=0>(x)  y = Neg(x) }"
    objects = [unscheduled(Built(tmp_path, text).model).export(tmp_path / "a.o", "negate")[0]]
    objects.append(compiled.export(tmp_path / "encoder.o")[0])
    body = 'float x[6] = {1, 2, 3, 4, 5, 6}, f[6], y[6]; negate(x, f, y); printf("%g %g", f[5], y[4]);'
    assert run_c(tmp_path, "a.h", body, objects) == b"6 -5"


@pytest.mark.parametrize(("path", "message"), [("m.dll", r"must end in \.o or \.so"), ("exp.so", "by the C library")])
def test_a_bad_path_is_refused(compiled, tmp_path, path, message):
    with pytest.raises(Error, match=message):
        compiled.export(tmp_path / path)
    assert not list(tmp_path.iterdir())
