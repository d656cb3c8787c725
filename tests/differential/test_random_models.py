"""A model with a bundle behaves as it does without. `scripts/fuzz` plays many more of these."""

import pytest

from tests.differential.campaign import Campaign


@pytest.mark.full
def test_seeds_that_once_found_a_fault():
    campaign = Campaign(lean=False, max_shrunk=0).run([3898, 4825])
    assert not campaign.groups, campaign.report()


@pytest.mark.parametrize(
    ("seeds", "lean"),
    [(range(40), True), pytest.param(range(300), False, marks=pytest.mark.full)],
    ids=["lean", "every fragment"],
)
def test_random_models_behave_as_their_eager_twins(seeds, lean):
    campaign = Campaign(lean, max_shrunk=3).run(seeds, jobs=2)
    if campaign.groups:
        pytest.fail(campaign.report(), pytrace=False)
    # A fallback would pass too, so most modules must be compiled whole, and most calls must reach generated code.
    assert campaign.share("root modules") > 0.5
    assert campaign.share("region modules") > 0.9
    assert campaign.share("region", "calls") > 0.5
