//! `try`, `shell` and the rest at a terminal.

use std::fs;

use super::User;
use super::screen::Screen;
use crate::support::{Daemon, eventually};

const QUESTION: &str = "[k]eep for later: ";

#[test]
fn try_takes_keys_shows_colours_and_commits_on_yes() {
    for unprivileged in [false, true] {
        let user = User::new(unprivileged, "echo old >name");
        let code = r#"execctl try -c 'stty size; read -p "Who? " who; printf "$who\033[2J\n" >name; exit 4'"#;
        let mut screen = Screen::open(&user, code);
        screen.expect("30 100");
        screen.expect("Who? ");
        screen.press("Ada\r");
        assert!(screen.expect(QUESTION).contains("\x1b[33mmodified\x1b[0m  name"));
        screen.press("d\r");
        assert!(screen.expect(QUESTION).contains("\x1b[32m+Ada\\u{1b}[2J\x1b[0m"));
        assert_eq!(user.read("name").unwrap(), "old\n");
        screen.press("y\r");
        screen.expect("Committed: 1 modified.");
        assert_eq!(screen.finish(), 4);
        assert_eq!(user.read("name").unwrap(), "Ada\x1b[2J\n");
        assert!(user.is_tidy());
    }
}

#[test]
fn ctrl_c_stops_the_command_and_no_writes_nothing() {
    // With a pipe in the way, the key becomes a signal to execctl itself.
    for redirection in ["", "> >(trap '' INT; cat)"] {
        let user = User::new(false, "");
        let mut screen = Screen::open(
            &user,
            &format!("exec execctl try -c 'touch new; echo ready; sleep 600' {redirection}"),
        );
        screen.expect("ready");
        screen.press("\x03");
        screen.expect(QUESTION);
        screen.press("n\r");
        assert_eq!(screen.finish(), 130);
        assert!(user.read("new").is_none() && user.is_tidy());
    }
}

#[test]
fn a_conflict_is_overwritten_only_on_a_second_yes() {
    let user = User::new(false, "echo old >file");
    let mut screen = Screen::open(&user, "execctl try -c 'echo mine >file'");
    screen.expect(QUESTION);
    fs::write(user.project().join("file"), "theirs").unwrap();
    screen.press("y\r");
    assert!(screen.expect(QUESTION).contains("Overwrite them?"));
    screen.press("n\r");
    screen.expect("The changes are kept. To commit or discard them: ");
    let resume = screen.expect("\r\n");
    assert_eq!((screen.finish(), user.read("file").unwrap()), (0, "theirs".into()));

    let mut screen = Screen::open(&user, &resume);
    for question in ["Commit these changes?", "Overwrite them?"] {
        assert!(screen.expect(QUESTION).contains(question));
        screen.press("y\r");
    }
    assert_eq!((screen.finish(), user.read("file").unwrap()), (0, "mine\n".into()));
    assert!(user.is_tidy());
}

#[test]
fn closing_the_terminal_leaves_nothing() {
    for (code, sign) in [("execctl try", "(try) "), ("execctl try -- touch new", QUESTION)] {
        let user = User::new(false, "");
        Screen::open(&user, code).expect(sign);
        eventually("all is gone", || user.is_tidy());
        assert!(user.read("new").is_none());
    }
}

#[test]
fn shell_follows_the_window_and_passes_its_exit_code_on() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "secret").start();
    let user = User::of(&daemon, "");
    let id = user.ok("execctl create");
    let mut screen = Screen::open(&user, &format!("execctl shell {}", &id[..8]));
    screen.expect(&format!("({}) ", &id[..8]));
    screen.resize(61, 17);
    screen.press("until [ \"$(stty size)\" = '17 61' ]; do sleep 0.01; done; echo $TERM >term; exit 7\r");
    assert_eq!(screen.finish(), 7);
    assert_eq!(user.ok(&format!("execctl run {} -- cat term", id.trim())), "xterm\n");
    user.fails(&format!("execctl shell {id}"), 125, "needs a terminal");
}

#[test]
fn a_transfer_shows_its_progress_and_an_archive_is_not_printed() {
    let daemon = Daemon::start();
    let user = User::of(&daemon, "head -c 3145728 /dev/zero >../large");
    let mut screen =
        Screen::open(&user, "S=$(execctl create); execctl cp ../large $S:; execctl diff --tar $S");
    screen.expect("/3.00 MiB");
    screen.expect("Copied 1 file, 3.00 MiB.");
    screen.expect("an archive is not for a terminal");
    assert_eq!(screen.finish(), 1);
}
