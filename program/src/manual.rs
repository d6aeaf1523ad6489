//! Man pages, shell completions and the CLI reference, all made from a program's own definition of its arguments.

use std::{io::Write, str::FromStr};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

/// What `--generate` prints.
#[derive(Clone, Copy, Debug)]
pub enum Page {
    Man,
    Markdown,
    Completions(Shell),
}

impl FromStr for Page {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "man" => Ok(Self::Man),
            "markdown" => Ok(Self::Markdown),
            shell => shell
                .parse()
                .map(Self::Completions)
                .map_err(|_| "use bash, zsh, fish, man or markdown".into()),
        }
    }
}

impl Page {
    pub fn print(self, mut command: Command) -> Result<()> {
        let mut page = Vec::new();
        let name = command.get_name().to_owned();
        match self {
            Self::Completions(shell) => {
                clap_complete::generate(shell, &mut command, name, &mut page)
            }
            Self::Man => clap_mangen::Man::new(command).render(&mut page)?,
            Self::Markdown => {
                command = command.disable_help_subcommand(true).bin_name(name);
                command.build();
                markdown(&mut command, "##", &mut page)?;
            }
        }
        Ok(std::io::stdout().write_all(&page)?)
    }
}

fn markdown(command: &mut Command, heading: &str, page: &mut Vec<u8>) -> Result<()> {
    let help = command.render_help().to_string();
    let help: Vec<_> = help.lines().map(str::trim_end).collect();
    writeln!(
        page,
        "{heading} {}\n\n```text\n{}\n```\n",
        command.get_bin_name().unwrap_or_default(),
        help.join("\n")
    )?;
    command
        .get_subcommands_mut()
        .filter(|sub| !sub.is_hide_set())
        .try_for_each(|sub| markdown(sub, "###", page))
}
