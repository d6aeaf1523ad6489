//! `ctl acl`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use roost_acl::{Directory, Finding, Operation, Rules, SHIPPED, export::Format};
use roost_client::AskError;
use roost_host::{files, report::Hinted};
use roost_proto::{
    LoginName, Name, filter,
    verbs::{self, Denial},
};
use roost_text::{printable, quoted};
use serde_json::json;

use crate::{
    cli::{AclTask, ExportFormat},
    exit::Exit,
    output::terminal::{self, BAD, GOOD},
    session::Session,
};

fn load(path: &Path) -> Result<Rules> {
    (files::read_text(path)?
        .parse()
        .with_context(|| format!("cannot use the rules in {}", path.display())))
    .hint("`ctl acl shipped` prints a file that explains the format")
}

pub(crate) async fn run(session: &Session, task: AclTask) -> Result<Exit> {
    match task {
        AclTask::Check { file } => return check(session, file.as_deref()).await,
        AclTask::Explain {
            who,
            operation,
            topic,
            role,
            rules,
        } => {
            return explain(session, &who, operation, &topic, role, rules.as_deref()).await;
        }
        AclTask::Reload => reload(session).await?,
        AclTask::Denials => {
            let request = verbs::Denials {
                with_failed_logins: true,
            };
            denials(session, &session.ask(&request).await?)
        }
        AclTask::Shipped => terminal::verbatim(SHIPPED),
        AclTask::Export {
            format,
            logins,
            rules,
            topics_only,
            settings,
        } => {
            let format = match format {
                ExportFormat::Mosquitto => Format::Mosquitto,
                ExportFormat::Rabbitmq => Format::Rabbitmq,
            };
            match logins.filter(|_| !settings) {
                None => terminal::verbatim(format.settings()),
                Some(logins) => {
                    let rules = rules.as_deref().map_or(Ok(Rules::shipped()), load)?;
                    let directory = Directory::from_list(rules, &files::read_text(&logins)?)
                        .with_context(|| {
                            format!("cannot use the logins in {}", logins.display())
                        })?;
                    terminal::verbatim(
                        &directory
                            .export(format, topics_only)
                            .context("cannot export the rules")?,
                    );
                    terminal::note(
                        "The promises also need the broker's settings that --settings prints.",
                    );
                }
            }
        }
    }
    Ok(Exit::Ok)
}

fn describe(Finding { role, problem, fix }: &Finding) -> String {
    format!("role `{role}` {problem}\n    fix: {fix}")
}

async fn reload(session: &Session) -> Result<()> {
    let in_force = session
        .ask(&verbs::Reload {})
        .await
        .context("cannot reload")?;
    let rules: Rules = in_force.text.parse()?;
    let findings = rules.check();
    for finding in &findings {
        terminal::note(format!("warning: {}", describe(finding)));
    }
    let roles = rules.roles().count();
    let json = json!({ "reloaded": true, "roles": roles, "findings": findings });
    session.confirm(json, format!("reloaded: {roles} roles are in force"));
    Ok(())
}

async fn check(session: &Session, file: Option<&Path>) -> Result<Exit> {
    let rules = match file {
        Some(file) => load(file)?,
        None => session
            .ask(&verbs::Rules { login: None })
            .await?
            .text
            .parse()?,
    };
    let findings = rules.check();
    match &findings[..] {
        _ if session.json => terminal::json_lines(&findings),
        [] => terminal::say(format!(
            "{GOOD}no problems{GOOD:#} in {} roles",
            rules.roles().count()
        )),
        _ => findings.iter().map(describe).for_each(terminal::say),
    }
    for missed in rules.missed_upgrades() {
        let text = format!("optional: {}", describe(&missed));
        if session.json {
            terminal::note(text)
        } else {
            terminal::say(text)
        }
    }
    Ok(if findings.is_empty() {
        Exit::Ok
    } else {
        Exit::Failed
    })
}

async fn explain(
    session: &Session,
    who: &LoginName,
    operation: Operation,
    topic: &str,
    role: Option<Name>,
    file: Option<&Path>,
) -> Result<Exit> {
    let judged = match operation {
        Operation::Subscribe => {
            filter::split_shared(topic)
                .with_context(|| format!("{} is not a topic filter", quoted(topic)))?
                .1
        }
        _ => topic,
    };
    ensure!(
        operation == Operation::Subscribe || filter::is_topic(topic),
        "{} is not a topic to publish on",
        quoted(topic)
    );
    let (rules, role_of_login) = match file {
        Some(file) => (load(file)?, None),
        None => {
            let mut caller = session.connect().await?;
            let in_force = match caller
                .try_ask(&verbs::Rules {
                    login: Some(who.clone()),
                })
                .await
            {
                Err(error) if matches!(error.kind, AskError::Declined(_)) => {
                    caller.try_ask(&verbs::Rules { login: None }).await
                }
                answer => answer,
            }?;
            (in_force.text.parse()?, in_force.role)
        }
    };
    let folded = who.folded();
    let role = rules
        .role(
            role.as_deref()
                .or(role_of_login.as_deref())
                .unwrap_or(&folded),
        )
        .with_context(|| format!("cannot tell the role of `{who}`"));
    let role =
        role.hint("name a login or a role; with --rules, name a login's role with --role")?;
    let refusal = role.refusal(operation, who, judged);
    let grant = role
        .grant_for(operation, who, judged)
        .filter(|_| refusal.is_none());
    let withheld = role
        .withholding(who, judged)
        .filter(|_| operation == Operation::Subscribe);
    match (grant, &refusal) {
        _ if session.json => terminal::json_lines([json!({
            "allowed": refusal.is_none(), "role": role.name, "grant": grant.map(ToString::to_string), "withheld": withheld,
            "cause": refusal.as_ref().map(|it| &it.cause), "fix": refusal.as_ref().map(|it| it.fix.to_string()),
        })]),
        (Some(grant), _) => terminal::say(format!(
            "{GOOD}allowed{GOOD:#} by {grant} in roles.{}.{operation}, with {{id}} = {who}{}",
            role.name,
            withheld
                .map(|it| format!("\n    but {it}"))
                .unwrap_or_default()
        )),
        (None, Some(refusal)) => {
            let fix = refusal.fix.to_string();
            terminal::say(format!(
                "{BAD}denied{BAD:#}: {refusal}\n    fix: {}",
                printable(&fix)
            ));
        }
        (None, None) => {}
    }
    Ok(if refusal.is_none() {
        Exit::Ok
    } else {
        Exit::NeverRan
    })
}

fn denials(session: &Session, denials: &[Denial]) {
    match denials {
        _ if session.json => terminal::json_lines(denials),
        [] => terminal::note(
            "nothing that the rules still deny has been tried since the broker started",
        ),
        // Not a table: the topic and the line to add must not be cut.
        _ => denials.iter().for_each(print_denial),
    }
}

fn print_denial(denial: &Denial) {
    let login = denial.login.as_deref().unwrap_or("an unknown login");
    let role = denial
        .role
        .as_ref()
        .map(|role| format!(" ({role})"))
        .unwrap_or_default();
    let operation = &denial.operation;
    let times = match denial.count {
        1 => "once".into(),
        count => format!("{count} times"),
    };
    let subject = match denial.address {
        Some(address) => format!(
            "from {address} as client {}",
            quoted(denial.client_id.as_deref().unwrap_or_default())
        ),
        None => printable(&denial.topic).into(),
    };
    let last = terminal::ago(denial.last);
    let fix = printable(&denial.fix);
    terminal::say(format!(
        "{login}{role}: {operation} {subject}, {times}, last {last}\n    fix: {fix}"
    ));
}
