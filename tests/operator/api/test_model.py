import re

import pytest
import yaml
from pydantic import ValidationError

import rankwise
from rankwise_operator.api import problems
from rankwise_operator.api.crd import job_schema
from rankwise_operator.api.generate import generated_files
from rankwise_operator.api.job import TrainingJob
from tests.support import specs
from tests.support.jobs import ROOT, stored


@pytest.mark.parametrize("file", generated_files())
def test_generated_files_match_the_model(file):
    assert (ROOT / file).read_text() == generated_files()[file], "run: make generate"


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "charts" / "rankwise" / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == rankwise.__version__


@pytest.mark.parametrize("case", specs.BAD)
def test_a_bad_job_is_refused_with_its_cause(case):
    manifest, cause = specs.BAD[case]
    with pytest.raises(ValidationError) as caught:
        TrainingJob.model_validate(manifest)
    assert cause in "\n".join(problems.describe(caught.value))


@pytest.mark.parametrize("case", specs.GOOD)
def test_a_good_job_survives_a_round_trip(case):
    job = TrainingJob.model_validate(specs.GOOD[case])
    assert TrainingJob.model_validate(job.manifest()).manifest() == job.manifest()


def test_every_field_has_a_description():
    def undescribed(schema):
        for name, field in schema.get("properties", {}).items():
            if not re.search(r"\w", field.get("description", "")):
                yield name
            yield from undescribed(field.get("items", field))

    assert list(undescribed(job_schema())) == ["apiVersion", "kind", "metadata"]


@pytest.mark.parametrize(
    ("spec", "ranks"),
    [({}, 1), ({"nodes": 2, "gpusPerNode": 4}, 8), ({"gpusPerNode": 4, "procsPerNode": 1}, 1)],
)
def test_ranks_default_to_one_for_each_gpu(spec, ranks):
    assert stored(**spec).spec.world_size == ranks
