import ast
from pathlib import Path

import nbclient
import nbformat


def test_the_example_notebook_runs_and_shows_what_its_text_says(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "notebook.ipynb", 4)
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute()
    shown = [
        one.data
        for cell in notebook.cells
        for one in cell.get("outputs", ())
        if one.output_type == "execute_result"
    ]
    assert any("vega-lite" in one.get("text/html", "") for one in shown)
    chances = ast.literal_eval(shown[-1]["text/plain"])
    assert chances["steered"] < 0.1 < 0.2 < chances["ablated"] < 0.8 < 0.9 < chances["untouched"]
    assert not list(tmp_path.iterdir())
