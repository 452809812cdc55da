"""The `sql` language, on a real MariaDB."""

import json

import pytest
from code_support import MariaDB, assert_failed, assert_refused, eventually, execd_for, kinds, results


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    with MariaDB(tmp_path_factory.mktemp("db")) as mariadb:
        yield mariadb.start()


@pytest.fixture
def execd(tmp_path, mariadb):
    with execd_for(tmp_path, "--max-result-bytes", "1MiB", sql_url=mariadb.url) as execd:
        yield execd


def sql(execd, statement):
    return json.loads(execd.value(statement, language="sql"))


def is_running(execd, statement):
    return [statement] in sql(execd, "SELECT info FROM information_schema.processlist")["rows"]


def test_statements_and_their_tables(execd):
    sql(execd, "CREATE TABLE t (n INT, s TEXT, b BLOB, d DATE)")
    assert sql(execd, "select n from t") == {"columns": ["n"]}
    inserted = sql(execd, "INSERT INTO t VALUES (1, 'é\"😀', x'ff00', '2001-02-03'), (2, NULL, 'ok', NULL)")
    assert inserted == {"columns": ["affected_rows"], "rows": [[2]]}
    assert sql(execd, "\ufeff-- all\r\nSELECT * FROM t;\r\n\r\n") == {
        "columns": ["n", "s", "b", "d"],
        "rows": [["1", 'é"😀', "0xFF00", "2001-02-03"], ["2", None, "ok", None]],
    }
    assert ["t"] in sql(execd, "SHOW TABLES")["rows"]
    assert sql(execd, "WITH w AS (SELECT DATABASE()) SELECT * FROM w")["rows"] == [["sandbox"]]
    assert kinds(execd.events("SELECT 1", "sql")) == [
        "init",
        "execution_count",
        "result",
        "execution_complete",
    ]


def test_a_transaction_spans_calls(execd):
    for statement in "CREATE TABLE u (n INT)", "BEGIN", "INSERT INTO u VALUES (1)", "ROLLBACK":
        sql(execd, statement)
    assert sql(execd, "SELECT COUNT(*) FROM u")["rows"] == [["0"]]


@pytest.mark.parametrize("before", ["SET @a = 5; SELECT @a", "SELECT @a := 5; DO 1"])
def test_each_statement_of_a_script_has_a_result_up_to_the_first_failure(execd, before):
    events = execd.events(f"{before}; DELETE FROM missing; SET @a = 6", "sql")
    assert len(results(events)) == 2
    assert "sandbox.missing" in events[-1]["error"]["evalue"]
    assert sql(execd, "SELECT @a")["rows"] == [["5"]]


def test_errors_are_typed(execd):
    assert_failed(execd.events("SELECT * FROM missing", "sql"), "DBQueryError", "doesn't exist")
    assert_failed(execd.events("nonsense", "sql"), "DBExecError", "SQL syntax")
    late = "SELECT seq, (SELECT seq FROM seq_1_to_9 WHERE seq <= o.seq) FROM seq_1_to_9 o"
    assert_failed(execd.events(late, "sql"), "RowIterationError", "more than 1 row")
    endless = "SELECT * FROM seq_1_to_99999999999"
    assert_failed(execd.events(endless, "sql"), "ResultTooLarge", "max_result_bytes")
    assert not is_running(execd, endless)


def test_a_slow_statement_holds_up_no_other_and_can_be_interrupted(execd):
    with execd.stream("SELECT SLEEP(600)", "sql") as events:
        execd.codes.interrupt(next(events)["text"])
        assert_failed(events, "DBQueryError", "interrupted")
    with execd.stream("SELECT SLEEP(601)", "sql") as events:
        run = next(events)["text"]
        eventually("it runs", lambda: is_running(execd, "SELECT SLEEP(601)"))
        execd.codes.interrupt(run)
        assert_failed(events, "DBQueryError", "interrupted")
    assert not is_running(execd, "SELECT SLEEP(601)")


def test_overlapping_calls_have_a_limit(mariadb, tmp_path):
    with execd_for(tmp_path, "--max-sql-calls", "2", sql_url=mariadb.url) as execd:
        with execd.stream("SELECT SLEEP(602)", "sql") as one, execd.stream("SELECT SLEEP(603)", "sql") as two:
            assert_refused(execd.post("SELECT 1", "sql"), 429, "LIMIT_EXCEEDED", "max_sql_calls (2)")
            for events in one, two:
                execd.codes.interrupt(next(events)["text"])
                assert_failed(events, "DBQueryError", "interrupted")
                assert sql(execd, "SELECT 1")["rows"] == [["1"]]


def test_tables_count_against_the_total_on_streams(mariadb, tmp_path):
    def used():
        name = 'execd_budget_used{setting="streams_total_max_bytes"} '
        return int(execd.http.get("/metrics/prometheus").text.split(name)[1].split()[0])

    with execd_for(tmp_path, "--streams-total-max-bytes", "24MiB", sql_url=mariadb.url) as execd:
        endless = "SELECT REPEAT('x', 1000000) FROM seq_1_to_99999999"
        assert_failed(execd.events(endless, "sql"), "LimitExceeded", "streams_total_max_bytes")
        assert not is_running(execd, endless)
        # Each table makes an event of 8 MB, which fills the socket. The others wait in the daemon.
        with execd.stream("SELECT REPEAT('x', 4000000);" * 4, "sql") as events:
            eventually("the waiting tables are counted", lambda: used() > 11_000_000)
            assert len(results(events)) == 4
        eventually("they are released", lambda: used() < 1_000_000)


def test_a_socket_and_a_database_that_is_dropped(mariadb, tmp_path):
    with execd_for(tmp_path, sql_url=f"mysql://root@localhost/a%60b?socket={mariadb.socket}") as execd:
        sql(execd, "DROP DATABASE `a``b`")
        assert_failed(execd.events("SHOW TABLES", "sql"), "DBExecError", "No database selected")
        assert sql(execd, "SELECT DATABASE()")["rows"] == [["a`b"]]


def test_a_database_that_is_down_then_up(tmp_path):
    with MariaDB(tmp_path) as mariadb, execd_for(tmp_path, sql_url=mariadb.url) as execd:
        assert_failed(execd.events("SELECT 1", "sql"), "DBInitError", f"{mariadb.port}: Connection refused")
        mariadb.start()
        sql(execd, "CREATE TABLE kept (n INT)")
        mariadb.stop()
        mariadb.start()
        assert sql(execd, "SHOW TABLES")["rows"] == [["kept"]]
        with execd.stream("SELECT SLEEP(600)", "sql") as events:
            eventually("it runs", lambda: is_running(execd, "SELECT SLEEP(600)"))
            mariadb.process.kill()
            assert_failed(events, "DBQueryError", "closed")
        mariadb.stop()
        mariadb.start()
        assert sql(execd, "SELECT 1")["rows"] == [["1"]]


def test_a_bad_url_is_named_without_its_password(tmp_path):
    with execd_for(tmp_path, sql_url="mysql://root:hunter2@127.0.0.1:no-port/db") as execd:
        events = execd.events("SELECT 1", "sql")
        assert_failed(events, "DBInitError", "sql_url")
        assert "hunter2" not in str(events)
