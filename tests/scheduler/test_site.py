import os
from pathlib import Path

import pytest

from dstrain.config.shipped import shipped_folder
from dstrain.errors import UserError
from dstrain.scheduler.site import Site, load_site, seconds_of


def site_file(text, path="site.yaml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("90", 5400),
        ("2:30", 150),
        ("1:02:03", 3723),
        ("1-2", 93_600),
        ("1-0:30", 88_200),
        ("1-0:0:1", 86_401),
    ],
)
def test_every_form_of_time_limit(time, seconds):
    assert seconds_of(time) == seconds


def test_a_site_files_values_stay_as_typed():
    site = load_site(site_file("time: 12:00:00\naccount: 0123\nqos: no\nmem: null\ncpus-per-task: 8"), {})
    assert (site.time, site.account, site.qos, site.mem, site.cpus) == ("12:00:00", "0123", "no", None, 8)


def test_flags_replace_values_and_add_to_lists():
    flags = {
        "partition": "debug",
        "account": None,
        "gpus_per_node": 0,
        "setup": ["source env"],
        "sbatch": None,
    }
    site = load_site(shipped_folder("slurm") / "site.yaml", flags)
    assert (site.partition, site.account, site.gpus, site.tasks) == ("debug", "my-project", 0, 1)
    assert (site.setup[0], site.setup[-1]) == ("module load cuda", "source env")
    assert site.sbatch == ("--mail-type=END,FAIL",)


def test_the_site_file_is_the_flags_then_the_variables_then_the_usual_one():
    assert load_site(None, {}) == Site()
    site_file("qos: usual", "dstrain/site.yaml")
    assert load_site(None, {}).qos == "usual"
    os.environ["DSTRAIN_SITE"] = site_file("qos: variable", "variable.yaml")
    assert load_site(None, {}).qos == "variable"
    assert load_site(site_file("qos: flag"), {}).qos == "flag"


def test_an_option_may_be_written_in_any_of_sbatchs_ways():
    site = Site(sbatch=["--exclusive", "--exclude n1", "-x n2", "--comment=two words"])
    assert site.sbatch == ("--exclusive", "--exclude=n1", "-xn2", "--comment=two words")


@pytest.mark.parametrize(("time", "lead"), [(None, 300), ("0", 300), ("24:00:00", 300), ("4", 60)])
def test_the_lead_shrinks_for_a_short_job(time, lead):
    assert Site(time=time).lead == lead


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"time": "2h"}, "not a time limit"),
        ({"partition": "a\n#SBATCH --nodes=9"}, "one line"),
        ({"sbatch": ["exclusive"]}, "not an option"),
        ({"gpus_per_node": 4, "tasks_per_node": 8}, "each GPU takes one rank"),
        ({"time": "5", "signal_lead": 300}, "Lower --signal-lead"),
        ({"sbatch": ["--output=a.log"]}, "--log-dir"),
        ({"signal": "TERM"}, "'USR1' or 'USR2'"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        load_site(None, flags)


def test_a_bad_site_file_is_named():
    with pytest.raises(UserError, match=r"site\.yaml: Unknown setting 'partion'\. Did you mean 'partition'"):
        load_site(site_file("partion: gpu"), {})
    with pytest.raises(UserError, match=r"Cannot read absent\.yaml"):
        load_site("absent.yaml", {})
