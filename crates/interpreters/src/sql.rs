//! SQL, on a MySQL or MariaDB server.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use execd_budget::{BodyCharge, Exceeded, Reservation};
use execd_conf::LiveSettings;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, QueryResult, TextProtocol, Value};
use serde_json::json;
use serde_json::value::to_raw_value;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::event::{CodeEvent, Exception, Execution, Fault, OnFinish, Reporter};

/// For connecting, for a ping, and for an interrupted statement to end.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);
/// The server forgets a kill that arrives before its statement does.
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// A growing table reserves its memory in steps of this size.
const RESERVE_STEP_BYTES: u64 = 64 << 10;
const NO_DATABASE_SELECTED: u16 = 1046;
const UNKNOWN_DATABASE: u16 = 1049;

pub struct Database {
    settings: LiveSettings,
    /// Successive calls share this connection, and so its transaction and variables.
    kept: Mutex<Option<Conn>>,
    running: DashMap<String, CancellationToken>,
}

impl Database {
    pub fn new(settings: LiveSettings) -> Self {
        Self { settings, kept: Mutex::default(), running: DashMap::new() }
    }

    pub fn run(self: Arc<Self>, statements: String, on_finish: OnFinish) -> Result<Execution, Exceeded> {
        let slot = execd_budget::SQL_CALLS.try_reserve(1)?;
        let id = Uuid::new_v4().to_string();
        let stop = CancellationToken::new();
        let (execution, mut reporter) =
            Execution::new(id.clone(), self.settings.get().stall_timeout.0, on_finish);
        self.running.insert(id.clone(), stop.clone());
        let body_charge = BodyCharge::current();
        tokio::spawn(async move {
            // A call that overlaps another gets a connection of its own, and waits for nothing.
            let outcome = match self.kept.try_lock() {
                Ok(mut kept) => self.execute(&mut kept, &statements, &mut reporter, &stop).await,
                Err(_) => self.execute(&mut None, &statements, &mut reporter, &stop).await,
            };
            self.running.remove(&id);
            // The slot is free before the client hears of the end.
            drop((slot, statements, body_charge));
            reporter.finish(outcome);
        });
        Ok(execution)
    }

    pub fn interrupt(&self, id: &str) -> Option<()> {
        self.running.get(id).map(|stop| stop.cancel())
    }

    /// Leaves the connection in `kept` if it is fit for another call.
    async fn execute(
        &self,
        kept: &mut Option<Conn>,
        statements: &str,
        reporter: &mut Reporter,
        stop: &CancellationToken,
    ) -> Result<(), Exception> {
        let mut connection = match alive(kept.take()).await {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let statements = statements.trim_start_matches('\u{feff}').trim();
        let is_select = statements.get(..6).is_some_and(|word| word.eq_ignore_ascii_case("select"));
        let name = if is_select { "DBQueryError" } else { "DBExecError" };
        if stop.is_cancelled() {
            *kept = Some(connection);
            return Err(Exception::new(name, "the statement was interrupted before it began"));
        }
        let thread = connection.id();
        let max_bytes = self.settings.get().max_result_bytes.ceiling();
        let outcome = tokio::select! {
            outcome = report(&mut connection, statements, reporter, max_bytes, stop) => outcome,
            () = self.kill_when_stopped(thread, stop) => {
                return Err(Exception::new(name, "the statement was interrupted, and the server has not ended it"));
            }
        };
        // A new connection brings back a database that was dropped.
        if !matches!(&outcome, Err(Failure::Statement(error)) if has_code(error, NO_DATABASE_SELECTED)) {
            *kept = Some(connection);
        }
        outcome.map_err(|failure| match failure {
            Failure::Statement(error) => Exception::new(name, describe(&error)),
            Failure::Rows(error) => Exception::new("RowIterationError", describe(&error)),
            Failure::TooLarge(fault) => fault.into(),
        })
    }

    /// Returns only if the server will not end the statement.
    async fn kill_when_stopped(&self, thread: u32, stop: &CancellationToken) {
        stop.cancelled().await;
        let killing = async {
            let mut killer = self.connect().await.ok()?;
            while killer.query_drop(format!("KILL QUERY {thread}")).await.is_ok() {
                sleep(KILL_RETRY_INTERVAL).await;
            }
            Some(())
        };
        let _ = timeout(SERVER_TIMEOUT, killing).await;
    }

    async fn connect(&self) -> Result<Conn, Exception> {
        let failed = |cause: String| Exception::new("DBInitError", cause);
        // The cause is left out, since it could quote the password.
        let options = Opts::from_url(self.settings.get().sql_url.expose().unwrap_or_default().trim())
            .map_err(|_| {
                failed("sql_url is not a URL such as mysql://user:password@host:3306/database".into())
            })?;
        let address = (options.socket().map(String::from))
            .unwrap_or_else(|| format!("{}:{}", options.ip_or_hostname(), options.tcp_port()));
        let cause = match timeout(SERVER_TIMEOUT, open(options)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => describe(&error),
            Err(_) => format!("it gave no answer in {SERVER_TIMEOUT:?}"),
        };
        Err(failed(format!("cannot connect to the database at {address}: {cause}")))
    }
}

async fn alive(connection: Option<Conn>) -> Option<Conn> {
    let mut connection = connection?;
    timeout(SERVER_TIMEOUT, connection.ping()).await.ok()?.ok().map(|()| connection)
}

/// Creates the database if it is missing.
async fn open(options: Opts) -> mysql_async::Result<Conn> {
    let database = options.db_name().unwrap_or_default().replace('`', "``");
    // By default the client would move to whatever Unix socket the server names.
    let options = OptsBuilder::from_opts(options).prefer_socket(false);
    match Conn::new(options.clone()).await {
        Err(error) if has_code(&error, UNKNOWN_DATABASE) => {
            let mut connection = Conn::new(options.db_name(None::<String>)).await?;
            let create = format!("CREATE DATABASE IF NOT EXISTS `{database}` CHARACTER SET utf8mb4");
            connection.query_drop(create).await?;
            connection.query_drop(format!("USE `{database}`")).await?;
            Ok(connection)
        }
        opened => opened,
    }
}

fn has_code(error: &mysql_async::Error, code: u16) -> bool {
    matches!(error, mysql_async::Error::Server(error) if error.code == code)
}

/// The innermost cause: the outer ones only repeat it.
fn describe(error: &mysql_async::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

enum Failure {
    Statement(mysql_async::Error),
    Rows(mysql_async::Error),
    /// A table has passed `max_result_bytes`, or the total on streams.
    TooLarge(Fault),
}

/// Sends one result for each statement.
async fn report(
    connection: &mut Conn,
    statements: &str,
    reporter: &mut Reporter,
    max_bytes: u64,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let mut results = connection.query_iter(statements).await.map_err(Failure::Statement)?;
    let mut count = Some(CodeEvent::Count(1));
    while let Some(columns) = results.columns() {
        let mut reservation = execd_budget::STREAMS.charge(0);
        let table = if columns.is_empty() {
            let table = json!({ "columns": ["affected_rows"], "rows": [[results.affected_rows()]] });
            results.next().await.map_err(Failure::Statement)?;
            table.to_string()
        } else {
            let names: Vec<_> = columns.iter().map(|column| column.name_str()).collect();
            match table(&mut results, json!(names), max_bytes, &mut reservation).await {
                Err(failure @ Failure::TooLarge(_)) => {
                    drop(reservation);
                    stop.cancel();
                    let _ = results.drop_result().await;
                    return Err(failure);
                }
                table => table?,
            }
        };
        if let Some(count) = count.take() {
            reporter.send(count).await;
        }
        let text = to_raw_value(&table).expect("a string is JSON");
        drop((table, reservation));
        reporter.send(CodeEvent::Result([("text/plain".into(), text)].into())).await;
    }
    // The failure of a later statement shows only when its rows are asked for.
    results.next().await.map(drop).map_err(Failure::Statement)
}

/// The current result as JSON. `reservation` grows with it.
async fn table(
    results: &mut QueryResult<'_, '_, TextProtocol>,
    columns: serde_json::Value,
    max_bytes: u64,
    reservation: &mut Reservation,
) -> Result<String, Failure> {
    let mut table = format!(r#"{{"columns":{columns}"#);
    let mut has_rows = false;
    loop {
        let row = match results.next().await {
            Ok(Some(row)) => row,
            Ok(None) => return Ok(table + if has_rows { "]}" } else { "}" }),
            Err(error) if has_rows => return Err(Failure::Rows(error)),
            Err(error) => return Err(Failure::Statement(error)),
        };
        table += if std::mem::replace(&mut has_rows, true) { "," } else { r#","rows":["# };
        table += &serde_json::Value::from_iter(row.unwrap().into_iter().map(text)).to_string();
        if table.len() as u64 > max_bytes {
            return Err(Failure::TooLarge(Fault::TooLarge(max_bytes)));
        }
        let unreserved = (table.len() as u64).saturating_sub(reservation.amount());
        if unreserved >= RESERVE_STEP_BYTES {
            let more = execd_budget::STREAMS.reserve(unreserved).await;
            reservation.merge(more.map_err(|error| Failure::TooLarge(Fault::TooMany(error.to_string())))?);
        }
    }
}

/// Bytes that are not UTF-8 are given in hexadecimal, as SQL would write them.
fn text(cell: Value) -> Option<String> {
    let Value::Bytes(bytes) = cell else { return None };
    Some(String::from_utf8(bytes).unwrap_or_else(|binary| {
        let digits = binary.as_bytes().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        "0x".chars().chain(digits.map(|digit| char::from(b"0123456789ABCDEF"[usize::from(digit)]))).collect()
    }))
}
