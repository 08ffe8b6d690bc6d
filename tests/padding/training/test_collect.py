import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

from flatout.padding import measure
from flatout.padding.gemm import CHOICES, Gemm
from flatout.padding.measure import precision_of, random_operands, time_choices
from flatout.padding.plan import Resize
from flatout.padding.training import collect as collecting
from flatout.padding.training import shapes
from flatout.padding.training.collect import collect
from flatout.padding.training.logs import read_log
from flatout.runtime.files import BadFileError
from support.padding_fixtures import made_up_samples, write_log


def stream():
    return shapes.generated(0, shapes.Limits(1e6, 1e6))


@pytest.mark.parametrize("log_format", ["flatout", "autoheuristic"])
def test_a_log_killed_at_any_byte_resumes_with_no_row_lost_or_doubled(device, tmp_path, log_format):
    path = tmp_path / "log"
    with mock.patch.object(
        collecting, "_time", lambda _, __, choices: dict.fromkeys(choices, 1.25e-3)
    ):
        collect(stream(), 3, device, path, log_format=log_format)
        whole = path.read_bytes()
        for length in [*range(0, len(whole), 23), *range(len(whole) - 3, len(whole) + 1)]:
            path.write_bytes(whole[:length])
            with warnings.catch_warnings(action="ignore"):
                collect(stream(), 3, device, path, log_format=log_format)
            assert path.read_bytes() == whole


@pytest.mark.parametrize("log_format", ["flatout", "autoheuristic"])
def test_a_cut_line_that_an_editor_has_ended_is_timed_again(device, tmp_path, log_format):
    path = tmp_path / "log"
    with mock.patch.object(collecting, "_time", lambda _, __, choices: dict.fromkeys(choices, 1.0)):
        collect(stream(), 3, device, path, log_format=log_format)
        whole = path.read_bytes()
        path.write_bytes(whole[:-20] + b"\r\n\r\n")
        with pytest.warns(UserWarning, match="cut short"):
            collect(stream(), 3, device, path, log_format=log_format)
    assert path.read_bytes() == whole


@pytest.mark.quick
def test_a_longer_run_times_only_what_is_new(device, tmp_path):
    collect(stream(), 3, device, tmp_path / "log")
    before = (tmp_path / "log").read_text()
    result = collect(stream(), 5, device, tmp_path / "log")
    assert (result.resumed, len(result.samples)) == (3, 5)
    assert (tmp_path / "log").read_text().startswith(before)
    assert [s.gemm for s in read_log(tmp_path / "log")] == [s.gemm for s in result.samples]


@pytest.mark.quick
def test_running_out_of_memory_skips_the_shape(device):
    outcomes = [torch.OutOfMemoryError(), *[dict.fromkeys(CHOICES, 1.0)] * 2]
    with mock.patch.object(collecting, "time_choices", side_effect=outcomes):
        result = collect(stream(), 2, device)
    assert (result.out_of_memory, len(result.samples)) == ([next(stream())], 2)
    huge = Gemm(10**6 + 1, 10**6, 10**6, "float32")
    absurd = Gemm(10**17 + 1, 10**17, 10**17, "float32")
    assert collect([huge, absurd], 2, device).out_of_memory == [huge, absurd]


@pytest.mark.quick
def test_other_files_are_left_untouched(device, tmp_path):
    other_card = write_log(tmp_path / "log", made_up_samples(2))
    (tmp_path / "notes").write_text("m,k,n\n1,2,3")
    for path, message in ((other_card, "--mix-cards"), (tmp_path / "notes", "new file")):
        before = path.read_bytes()
        with pytest.raises(BadFileError, match=message):
            collect(stream(), 1, device, path)
        assert path.read_bytes() == before
    collect(stream(), 1, device, other_card, mix_cards=True)
    assert len(read_log(other_card)) == 3


def test_collecting_leaves_global_state_alone(device):
    state = torch.get_rng_state(), torch.backends.cuda.matmul.fp32_precision
    gemm = Gemm(5, 7, 9, "tf32")
    collect([gemm], 1, device)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert torch.backends.cuda.matmul.fp32_precision == state[1]
    with precision_of(gemm):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
def test_the_first_product_of_a_process_charges_every_choice_for_the_host(device):
    gemm = Gemm(8, 3, 2560, "float16")
    with mock.patch.dict(measure._host_seconds, clear=True):
        seconds = time_choices(gemm, *random_operands(gemm, device), CHOICES, rounds=0)
        assert len(measure._host_seconds) > 1
        assert all(measure._host_seconds.values())
    assert seconds.keys() == set(CHOICES)


@pytest.mark.parametrize(("free", "copies_a_call"), [(False, 3), (True, 0)])
def test_copies_are_timed_unless_they_are_free(device, free, copies_a_call):
    gemm = Gemm(5, 7, 9, "float32", compiled=True)
    gemm = replace(gemm, prepadded_a=free, prepadded_b=free, fused_trim=free)
    with mock.patch.object(Resize, "__call__", autospec=True, side_effect=Resize.__call__) as copy:
        time_choices(gemm, *random_operands(gemm, device), ["all"], rounds=0)
    assert copy.call_count == 2 * free + copies_a_call
