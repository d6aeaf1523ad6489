//! Finding the agent for a box among the files that `packaging/` builds.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use roost_client::Caller;
use roost_host::report::Hinted;
use roost_proto::{Info, Name, verbs};
use roost_text::{listed, quoted};

use super::local::Source;

const INSTALLED: &str = "/usr/share/roost/agents";

pub(super) struct Builds {
    /// One file for every box, or directories to look in.
    places: Vec<PathBuf>,
    by_kind: HashMap<String, Source>,
}

impl Builds {
    pub(super) fn new(from: Option<&Path>) -> Result<Self> {
        let places = match from {
            Some(from) => vec![
                from.canonicalize()
                    .with_context(|| format!("cannot read {}", from.display()))?,
            ],
            None => vec![
                INSTALLED.into(),
                std::env::current_exe()?.with_file_name(""),
            ],
        };
        Ok(Self {
            places,
            by_kind: HashMap::new(),
        })
    }

    pub(super) async fn for_box(&mut self, caller: &mut Caller, agent: &Name) -> Result<Source> {
        let info = caller
            .ask(&verbs::Actions {
                agent: agent.clone(),
            })
            .await?;
        let kind = info
            .system
            .get(Info::BUILD)
            .context("its agent is too old to upgrade itself")?;
        if !self.by_kind.contains_key(kind) {
            self.by_kind
                .insert(kind.clone(), Source::open(&self.find(kind)?)?);
        }
        Ok(self.by_kind[kind].clone())
    }

    fn find(&self, kind: &str) -> Result<PathBuf> {
        let patterns = patterns_for(kind);
        for place in &self.places {
            if place.is_file() {
                return Ok(place.clone());
            }
            let names: Vec<_> = place
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|it| it.file_name().into_string().ok())
                .collect();
            if let Some(name) =
                choose(&patterns, &names).with_context(|| format!("in {}", place.display()))?
            {
                return Ok(place.join(name));
            }
        }
        let places = listed(self.places.iter().map(|place| place.to_string_lossy()));
        let error = anyhow!("there is no {} in {places}", quoted(&patterns[0]));
        Err(error.hint(
            "name the directory of the builds with --from; docs/managing.md says how to make them",
        ))
    }
}

/// The names of the files that suit a kind of agent, the best first. A `*` stands for a version.
fn patterns_for(kind: &str) -> Vec<String> {
    // It is the box's word, and becomes part of a file's name.
    let kind = kind.replace(
        |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ' ',
        "",
    );
    let Some(architecture) = kind.strip_suffix(" package") else {
        let mut names = vec![format!("roost-agent-{kind}")];
        names.extend((kind == "armv7").then(|| "roost-agent-armv6".into()));
        names.extend((kind == std::env::consts::ARCH).then(|| "roost-agent".into()));
        return names;
    };
    let debians_name = match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "armv6" | "armv7" => "armhf",
        other => other,
    };
    vec![format!("roost-agent_*_{debians_name}.deb")]
}

fn choose<'a>(patterns: &[String], names: &'a [String]) -> Result<Option<&'a String>> {
    for pattern in patterns {
        let fits = |name: &&String| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => *name == pattern,
        };
        match names.iter().filter(fits).collect::<Vec<_>>()[..] {
            [] => {}
            [name] => return Ok(Some(name)),
            ref several => bail!("there are several versions: {}; leave one", listed(several)),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_box_gets_its_own_build_and_no_box_can_ask_for_another_file() {
        let names = [
            "roost-agent-aarch64",
            "roost-agent-armv6",
            "roost-agent-secret.txt",
            "roost-agent_0.2.0_arm64.deb",
            "roost-agent_0.2.0_armhf.deb",
            "roost-agent_0.1.0_amd64.deb",
            "roost-agent_0.2.0_amd64.deb",
        ]
        .map(String::from);
        let chosen = |kind| {
            choose(&patterns_for(kind), &names)
                .map(|name| name.map(String::as_str))
                .ok()
        };
        assert_eq!(chosen("aarch64"), Some(Some("roost-agent-aarch64")));
        assert_eq!(chosen("armv7"), Some(Some("roost-agent-armv6")));
        assert_eq!(
            chosen("aarch64 package"),
            Some(Some("roost-agent_0.2.0_arm64.deb"))
        );
        assert_eq!(
            chosen("armv6 package"),
            Some(Some("roost-agent_0.2.0_armhf.deb"))
        );
        assert_eq!(chosen("x86_64 package"), None);
        assert_eq!(
            ["riscv64", "secret.txt", "*", "../x"].map(chosen),
            [Some(None); 4]
        );
    }
}
