import csv
import json


def test_usage_as_a_table_json_and_csv(sordino, traffic):
    rows = json.loads(sordino("usage", "--json", "--since", "2h"))["rows"]
    counts = [(r["tenant"], r["requests"], r["completion_tokens"], r["refusals"]) for r in rows]
    assert counts == [("a", 3, 12, 1), ("b", 4, 16, 0)]
    as_csv = csv.DictReader(sordino("usage", "--csv", "--since", "2h").splitlines())
    assert [(row["tenant"], int(row["requests"])) for row in as_csv] == [("a", 3), ("b", 4)]
    assert sordino("usage", "--tenant", "b", "--since", "2h").splitlines()[2].split()[:4] == [
        "b",
        "m",
        "default",
        "4",
    ]
    assert "No tenant is or was named 'c'" in sordino("usage", "--tenant", "c")


def test_a_bill_says_that_the_name_had_another_holder(sordino, monkeypatch):
    monkeypatch.setattr("sordino.app.cli.evidence.log.err.print", (said := []).append)
    for _ in range(2):
        sordino("tenant", "add", "t")
        sordino("usage", "--tenant", "t")
        sordino("tenant", "remove", "t")
    assert ["'t~former-1'" in each for each in said] == [True]
