//! The rules file.

use std::path::Path;

use anyhow::{Context, Result};
use roost_acl::Rules;
use roost_host::{files, report::Hinted};

/// Reads a rules file, and logs what `ctl acl check` would find in it. An unedited copy of earlier shipped rules
/// stands for the present ones.
pub fn load_rules(path: &Path) -> Result<Rules> {
    let text = files::read_text(path)?;
    if roost_acl::is_outdated_copy(&text) {
        return Ok(Rules::shipped());
    }
    let parsed = text.parse::<Rules>();
    let rules = parsed
        .with_context(|| format!("cannot use the rules in {}", path.display()))
        .hint("correct that line; `ctl acl check FILE` tries a file without a broker")?;
    for finding in rules.check() {
        tracing::warn!(
            "{}: role `{}` {}; {}",
            path.display(),
            finding.role,
            finding.problem,
            finding.fix
        );
    }
    Ok(rules)
}
