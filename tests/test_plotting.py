import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt

from sb3_pcmlp import plotting
from sb3_pcmlp.__main__ import main
from tests.envs import Reach, modelling, tiny


@pytest.fixture(scope="module")
def agent():
    yield modelling(Reach()).learn(300)
    plt.close("all")


@pytest.mark.slow
def test_the_heat_map_is_hotter_outside_the_visited_states(agent):
    ax = plotting.plot_coverage(agent, dims=(0, 1))
    heat, points = ax.collections[0].get_array(), ax.collections[1].get_offsets()
    np.testing.assert_array_equal(points, agent.cover.reservoir.read()[0].obs[:, :2])
    assert heat[:, 0].mean() > 1.3 * heat[:, 30].mean()


def test_imagined_rollouts_follow_real_ones_and_drift_with_length(agent):
    real, imagined = (lines.get_segments() for lines in plotting.plot_rollouts(agent, length=5).collections[:2])
    assert len(real) == len(imagined) == 20
    assert 0 < np.abs(np.concatenate(real) - np.concatenate(imagined)).mean() < 0.05
    errors = plotting.plot_model_error(agent).lines[0].get_ydata()
    assert len(errors) == 21 and errors[0] == 0 < errors[1] < errors[10]


def test_bad_dimensions_are_named(agent):
    with pytest.raises(ValueError, match=r"`dims`.*0 to 2"):
        plotting.plot_coverage(agent, dims=(0, 3))


@pytest.mark.slow
@pytest.mark.parametrize("with_buffer", [True, False])
def test_inspect_prints_the_settings_and_writes_the_plots(with_buffer, tmp_path, monkeypatch, capsys):
    agent = tiny(Reach(), bonus_coef=3).learn(40)
    agent.save(tmp_path / "Reach-v0")
    if with_buffer:
        agent.save_replay_buffer(tmp_path / "replay_buffer")
    monkeypatch.setattr(sys, "argv", ["sb3-pcmlp", "inspect", str(tmp_path)])
    main()
    printed = capsys.readouterr().out
    assert "bonus_coef: 3.0" in printed and "num_timesteps: 40" in printed and "'target_kl'" in printed
    height, width, _ = plt.imread(tmp_path / "diagnostics.png").shape
    assert (width > 2 * height) == with_buffer


def test_inspect_names_a_folder_with_no_agent(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sb3-pcmlp", "inspect", str(tmp_path)])
    with pytest.raises(SystemExit, match="holds no saved agent"):
        main()


@pytest.mark.slow
def test_inspect_chooses_the_class_that_saved_the_agent(tmp_path, monkeypatch, capsys):
    fixtures, picture = Path(__file__).parent / "fixtures", str(tmp_path / "plots.png")
    monkeypatch.setattr(sys, "argv", ["sb3-pcmlp", "inspect", str(fixtures / "format-2/pets.zip"), "-o", picture])
    main()
    assert "dynamics_fn: " in capsys.readouterr().out
    mbpo = fixtures / "mbpo-format-1" / "mbpo"
    sys.argv = ["sb3-pcmlp", "inspect", f"{mbpo}.zip", "--buffer", f"{mbpo}.pkl", "-o", str(tmp_path / "mbpo.png")]
    main()
    assert "real_ratio: 0.05" in capsys.readouterr().out and (tmp_path / "mbpo.png").exists()
    sys.argv = ["sb3-pcmlp", "inspect", str(fixtures / "879ff4c" / "exact-lock.zip")]
    with pytest.raises(SystemExit, match="not saved by PCMLP or PETS or MBPO"):
        main()
