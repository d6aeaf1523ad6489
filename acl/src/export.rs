//! Turns the rules into another broker's own permissions.

mod mosquitto;
mod rabbitmq;

use roost_proto::{Invalid, LoginName};

use crate::{Directory, Operation, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Mosquitto,
    Rabbitmq,
}

impl Format {
    /// The lines that the broker's own config needs.
    pub fn settings(self) -> &'static str {
        match self {
            Self::Mosquitto => mosquitto::SETTINGS,
            Self::Rabbitmq => rabbitmq::SETTINGS,
        }
    }
}

impl Directory {
    /// Gives Mosquitto's `acl_file`, or RabbitMQ's definitions.
    ///
    /// Neither broker can limit the retain flag or persistent sessions by login. Where the rules do, that is an error
    /// unless the caller asks for `topics_only`.
    pub fn export(&self, format: Format, topics_only: bool) -> Result<String, Invalid> {
        let logins: Vec<(&LoginName, &Role)> = self
            .logins
            .iter()
            .map(|(name, login)| Ok((name, &**self.rules.role(&login.role)?)))
            .collect::<Result<_, _>>()?;
        if let Some((_, role)) = logins.iter().find(|(_, role)| role.names_client()) {
            return Err(Invalid(format!(
                "{format:?} cannot be given the {{client}} in role `{}`; spell the client ids out",
                role.name
            )));
        }
        let limited = |role: &Role| {
            !role.persistent
                || role
                    .grants(Operation::Publish)
                    .iter()
                    .any(|grant| !role.grants(Operation::Retain).contains(grant))
        };
        let mut wider: Vec<_> = logins
            .iter()
            .filter(|(_, role)| limited(role))
            .map(|(_, role)| &role.name)
            .collect();
        wider.sort();
        wider.dedup();
        if !wider.is_empty() && !topics_only {
            return Err(Invalid(format!(
                "{format:?} cannot enforce `retain` or `persistent`, so these roles could do more there than the rules \
                 grant: {}. Roost's own programs ignore retained commands and heartbeats. To export who may publish and \
                 subscribe all the same, add --topics-only",
                roost_text::listed(wider)
            )));
        }
        match format {
            Format::Mosquitto => mosquitto::export(&logins),
            Format::Rabbitmq => rabbitmq::export(&logins),
        }
    }
}
