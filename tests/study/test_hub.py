"""The hub that other tests stand on, through the real client."""

import subprocess
import sys

import pytest

from cdtrack.errors import CdtrackError
from cdtrack.study import snapshots
from tests import hub


def test_a_revision_is_pinned_and_its_files_reach_this_process_and_its_children(monkeypatch, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "model/notes").write_text("first")
    with hub.serving(monkeypatch, tmp_path / "cache") as server:
        commit = server.publish("lab/tiny", tmp_path / "model", "step10")
        assert snapshots.of_repository("lab/tiny", "step10").commit == commit
        code = f"from cdtrack.study.snapshots import download; print(download('lab/tiny', '{commit}', 'notes').read_text())"
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "first\n"
        assert server.downloads() == ["config.json", "notes"]
        for repo, revision, message in [
            ("lab/tiny", "main", "no such revision"),
            ("lab/no", "main", "not exist"),
        ]:
            with pytest.raises(CdtrackError, match=message):
                snapshots.of_repository(repo, revision)
        server.gated.add("lab/tiny")
        server.use_cache(tmp_path / "other")
        with pytest.raises(CdtrackError, match="gated"):
            snapshots.of_repository("lab/tiny", "step10")
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        snapshots.of_repository("lab/tiny", "step10")
