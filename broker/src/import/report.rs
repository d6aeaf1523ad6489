//! What an import tells its user.

use std::fmt::{self, Display};

use roost_text::printable;

use super::source::Line;

#[derive(Debug, Default)]
pub struct Report {
    is_dry_run: bool,
    done: Vec<String>,
    left_out: Vec<String>,
    needless: Vec<String>,
}

const NEXT_STEPS: &str = "\
Next:
  1. Try the settings:      roost-broker check
  2. Free the ports:        systemctl disable --now mosquitto
  3. Start Roost:           systemctl restart roost-broker, or run it with the same --data and --rules as here
  4. See who has arrived:   ctl clients
     and who is refused:    ctl acl denials
  5. Show Home Assistant the boxes: ctl user role NAME homeassistant
Mosquitto's files are unchanged. To go back, stop Roost and start Mosquitto.
";

/// `1 login`, `2 logins`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Report {
    pub(super) fn new(is_dry_run: bool) -> Self {
        Self {
            is_dry_run,
            ..Self::default()
        }
    }

    pub(super) fn did(&mut self, what: impl Display) {
        self.done.push(what.to_string());
    }

    pub(super) fn warn(&mut self, what: impl Display) {
        let what = what.to_string();
        if !self.left_out.contains(&what) {
            self.left_out.push(what);
        }
    }

    pub(super) fn leave_out(&mut self, line: &Line, why: impl Display) {
        self.warn(format_args!("{line}: {why}"));
    }

    pub(super) fn do_without(&mut self, line: &Line, why: impl Display) {
        self.needless.push(format!("{line}: {why}"));
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done = if self.is_dry_run {
            "Would import"
        } else {
            "Imported"
        };
        let sections = [
            (done, &self.done),
            ("Not needed", &self.needless),
            ("Not carried over", &self.left_out),
        ];
        for (title, lines) in sections.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "{title}:")?;
            for line in lines {
                writeln!(f, "  {}", printable(line))?;
            }
            writeln!(f)?;
        }
        match self.is_dry_run {
            true => writeln!(
                f,
                "Nothing has been changed. Run this again without --dry-run."
            ),
            false => f.write_str(NEXT_STEPS),
        }
    }
}
