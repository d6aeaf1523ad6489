//! What is sent to boxes, and all that goes with it: a file to upload first, a warrant for each box, a file to collect.

mod builds;
mod local;
mod signer;
mod spool;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_client::{AskError, Caller};
use roost_host::{
    files,
    report::{self, Hinted},
};
use roost_proto::{
    Args, CommandId, Content, Digest, Name, Reply, Secret, Status, Term,
    errand::{self, Errand, Put},
    live::HOLD,
    verbs::{self, Addressee, Job},
};

pub(crate) use self::signer::{Signer, key_file};
use self::{
    builds::Builds,
    local::{Destination, Source},
};
use crate::{
    exit::Exit,
    follow::{Order, Part, Past, Tracker, Update},
    outcome::{Outcome, Reach},
    output::{terminal, transcript::Flaw},
    session::all_pages,
};

/// The new agent has two minutes, twice under the package, and the old one then has to come back.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(360);

pub(crate) struct Shipment {
    pub(crate) action: Name,
    kind: Kind,
    /// What the spool keeps for this process.
    held: BTreeSet<Content>,
}

enum Kind {
    Command(Rc<Args>, Option<Source>),
    Put(Put, Source),
    Get(String, Destination),
    PushConfig(Source, Signer),
    ShowConfig(Signer),
    Upgrade(Builds, Signer),
}

/// One box's command, and the file that must be in the spool first.
type Prepared = (Rc<Args>, Option<Source>);

fn check_remote(path: &str) -> Result<()> {
    ensure!(
        path.starts_with('/'),
        "the path on the box must start with /, and {} does not",
        roost_text::quoted(path)
    );
    Ok(())
}

impl Shipment {
    fn new(action: Name, kind: Kind) -> Self {
        Self {
            action,
            kind,
            held: BTreeSet::new(),
        }
    }

    pub(crate) fn command(action: Name, args: Args) -> Result<Self> {
        ensure!(
            !errand::needs_spool(&args),
            "an argument's name cannot start with @"
        );
        Ok(Self::new(action, Kind::Command(args.into(), None)))
    }

    /// Reads all of standard input for a command's action. The same input under the same id is the same command.
    pub(crate) fn read_stdin(&mut self, password: &Secret, id: &CommandId) -> Result<()> {
        if let Kind::Command(args, input) = &mut self.kind {
            let source = Source::of_stdin(&password.derive(&format!("Roost stdin {id}")))?;
            Rc::make_mut(args)
                .0
                .insert(errand::STDIN.into(), source.content.to_string());
            *input = Some(source);
        }
        Ok(())
    }

    pub(crate) fn put(local: &Path, remote: &str) -> Result<Self> {
        check_remote(remote)?;
        let source = Source::open(local)?;
        let mut path = remote.to_owned();
        if remote.ends_with('/') {
            let name = local
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|_| source.path.is_some());
            path += name.context(
                "this has no name that the box could use; end the path on the box with one",
            )?;
        }
        let put = Put {
            path,
            content: source.content,
            mode: source.mode,
        };
        Ok(Self::new(Name::known(errand::PUT), Kind::Put(put, source)))
    }

    pub(crate) fn get(remote: &str, local: &Path) -> Result<Self> {
        check_remote(remote)?;
        let destination = Destination::new(local, remote)?;
        Ok(Self::new(
            Name::known(errand::GET),
            Kind::Get(remote.into(), destination),
        ))
    }

    pub(crate) fn push_config(file: &Path, signer: Signer) -> Result<Self> {
        let text = files::read_text(file)?;
        // Its own hint is for a box.
        roost_agent::Config::check_pushed(&text)
            .map_err(|error| anyhow!(report::layers(&error).join(": ")))
            .with_context(|| format!("cannot push {}", file.display()))
            .hint("docs/managing.md says what a pushed config can have")?;
        let mut source = Source::of_stream(text.as_bytes())?;
        source.path = file.canonicalize().ok();
        Ok(Self::new(
            Name::known(errand::PUSH_CONFIG),
            Kind::PushConfig(source, signer),
        ))
    }

    pub(crate) fn show_config(signer: Signer) -> Self {
        Self::new(Name::known(errand::SHOW_CONFIG), Kind::ShowConfig(signer))
    }

    pub(crate) fn upgrade(from: Option<&Path>, signer: Signer) -> Result<Self> {
        Ok(Self::new(
            Name::known(errand::UPGRADE),
            Kind::Upgrade(Builds::new(from)?, signer),
        ))
    }

    pub(crate) fn is_errand(&self) -> bool {
        !matches!(self.kind, Kind::Command(..))
    }

    pub(crate) fn file_read(&self) -> Option<&Path> {
        match &self.kind {
            Kind::Put(_, source) | Kind::PushConfig(source, _) => source.path.as_deref(),
            _ => None,
        }
    }

    pub(crate) fn file_written(&self) -> Option<&Path> {
        match &self.kind {
            Kind::Get(_, destination) => destination.0.as_deref(),
            _ => None,
        }
    }

    /// The arguments that are the same for every box and at every time.
    pub(crate) fn args(&self) -> Args {
        let content = |text: String| Args([(errand::CONTENT.into(), text)].into());
        match &self.kind {
            Kind::Command(args, _) => Args::clone(args),
            Kind::Put(put, _) => Errand::Put(put.clone()).args(),
            Kind::Get(path, _) => Errand::Get(path.clone()).args(),
            Kind::PushConfig(source, _) => content(source.content.to_string()),
            Kind::ShowConfig(_) | Kind::Upgrade(..) => content(String::new()),
        }
    }

    /// The broker says which boxes a target stands for, and must not get a warrant for one that the owner has not named.
    pub(crate) fn check_boxes(&self, target: &[Term], boxes: &[Addressee]) -> Result<()> {
        let is_signed = matches!(
            self.kind,
            Kind::PushConfig(..) | Kind::ShowConfig(_) | Kind::Upgrade(..)
        );
        match boxes
            .iter()
            .find(|it| is_signed && !Term::may_include(target, &it.name))
        {
            Some(stranger) => bail!(
                "the broker counts `{}` among the target, which it is not; nothing was signed",
                stranger.name
            ),
            None => Ok(()),
        }
    }

    /// How long a box is waited for that drops out while this runs.
    pub(crate) fn patience_if_down(&self, is_streamed: bool) -> Duration {
        match self.kind {
            Kind::Upgrade(..) => UPGRADE_PATIENCE,
            Kind::Command(..) if !is_streamed => Duration::ZERO,
            _ => HOLD,
        }
    }

    /// Sends it to some boxes, and gives one outcome for each.
    pub(crate) async fn send(
        &mut self,
        tracker: &mut Tracker,
        order: &Order<'_>,
        boxes: &[(&Addressee, CommandId)],
        show: &mut dyn FnMut(Update<'_>),
    ) -> Vec<Outcome> {
        let prepared = tracker
            .unless_interrupted(async |caller| self.prepare(caller, order.past, boxes).await)
            .await;
        let mut prepared = prepared.unwrap_or_default().into_iter();
        let mut parts = Vec::new();
        let mut outcomes = Vec::new();
        for (addressee, id) in boxes {
            match prepared.next() {
                Some(Ok(args)) => parts.push(Part {
                    addressee,
                    id: id.clone(),
                    args,
                }),
                failure => {
                    let unsent =
                        self.unsent(addressee, id, failure.and_then(Result::err).as_deref());
                    show(Update::Settled(&unsent));
                    outcomes.push(unsent);
                }
            }
        }
        let Kind::Get(_, destination) = &self.kind else {
            outcomes.extend(tracker.follow(order, &parts, show).await);
            return outcomes;
        };
        let mut show_all_but_results = |update: Update<'_>| {
            if !matches!(update, Update::Settled(_)) {
                show(update)
            }
        };
        for mut outcome in tracker
            .follow(order, &parts, &mut show_all_but_results)
            .await
        {
            if outcome.reply.status == Status::Ok {
                collect(tracker, &mut outcome, destination).await;
            }
            show(Update::Settled(&outcome));
            outcomes.push(outcome);
        }
        outcomes
    }

    /// With no error, Ctrl-C has kept it from being sent.
    fn unsent(
        &self,
        addressee: &Addressee,
        id: &CommandId,
        error: Option<&anyhow::Error>,
    ) -> Outcome {
        let (reach, status) = match error.map(Exit::of_error) {
            None | Some(Exit::Unreached) => (Reach::Unsent, Status::Queued),
            Some(_) => (Reach::Answered, Status::Refused),
        };
        let reply = Reply {
            id: Some(id.clone()),
            action: Some(self.action.clone()),
            reason: Some(error.map_or("Ctrl-C came first".into(), |error| {
                report::layers(error).join(": ")
            })),
            ..Reply::new(status)
        };
        Outcome {
            hint: error.and_then(report::hint_of).map(Into::into),
            ..Outcome::new(addressee.name.clone(), reach, reply)
        }
    }

    /// Each box's arguments, once the spool has all that the box will ask for.
    async fn prepare(
        &mut self,
        caller: &mut Caller,
        past: Past,
        boxes: &[(&Addressee, CommandId)],
    ) -> Vec<Result<Rc<Args>, Rc<anyhow::Error>>> {
        if let Kind::Command(args, None) = &self.kind {
            return boxes.iter().map(|_| Ok(args.clone())).collect();
        }
        let mut results = Vec::new();
        let mut uploads = BTreeMap::<Content, (Source, Vec<usize>)>::new();
        for (index, (addressee, id)) in boxes.iter().enumerate() {
            let prepared = self.prepare_one(caller, past, addressee, id).await;
            results.push(prepared.map_err(Rc::new).map(|(args, source)| {
                if let Some(source) = source {
                    uploads
                        .entry(source.content)
                        .or_insert((source, Vec::new()))
                        .1
                        .push(index);
                }
                args
            }));
        }
        for (source, indexes) in uploads.into_values() {
            let receivers: Vec<_> = indexes.iter().map(|&index| boxes[index].0).collect();
            if let Kind::Put(put, _) = &self.kind
                && !spool::is_needed(caller, put, &receivers).await
            {
                continue;
            }
            self.held.insert(source.content);
            if let Err(error) = spool::upload(caller, &source).await.map_err(Rc::new) {
                for index in indexes {
                    results[index] = Err(error.clone());
                }
            }
        }
        results
    }

    async fn prepare_one(
        &mut self,
        caller: &mut Caller,
        past: Past,
        addressee: &Addressee,
        id: &CommandId,
    ) -> Result<Prepared> {
        let earlier = match past {
            Past::Fresh => None,
            Past::Retry | Past::Resume => earlier_job(caller, &addressee.name, id).await?,
        };
        // An action that a box does not list yet may be in a config that is on its way.
        let objection = addressee
            .objection
            .as_ref()
            .filter(|it| self.is_errand() || *it == errand::TOO_OLD);
        if let Some(objection) = objection.filter(|_| earlier.is_none()) {
            // A fleet service that has no spool objects too.
            spool::check_access(caller).await?;
            return Err(AskError::Declined(objection.clone()).into());
        }
        let to = &addressee.name;
        let (args, source) = match &mut self.kind {
            Kind::Command(args, source) => (Args::clone(args), source.clone()),
            Kind::Put(put, source) => (Errand::Put(put.clone()).args(), Some(source.clone())),
            Kind::Get(path, _) => {
                spool::check_access(caller).await?;
                (Errand::Get(path.clone()).args(), None)
            }
            Kind::PushConfig(source, signer) => {
                let errand = |warrant| Errand::PushConfig(source.content, warrant);
                (
                    signer.sign(errand, to, earlier.as_ref()),
                    Some(source.clone()),
                )
            }
            Kind::ShowConfig(signer) => {
                (signer.sign(Errand::ShowConfig, to, earlier.as_ref()), None)
            }
            Kind::Upgrade(builds, signer) => {
                let source = builds.for_box(caller, to).await?;
                let errand = |warrant| Errand::Upgrade(source.content, warrant);
                (signer.sign(errand, to, earlier.as_ref()), Some(source))
            }
        };
        // An earlier copy has brought its file, and one that the broker has refused gets another chance.
        let digest = Digest::of_command(&self.action, &args);
        let is_known = earlier.is_some_and(|job| {
            job.reply.digest == Some(digest) && job.reply.status != Status::Refused
        });
        Ok((args.into(), source.filter(|_| !is_known)))
    }

    /// From now on only its jobs keep its files in the spool.
    pub(crate) async fn release(&mut self, caller: &mut Caller) {
        for content in std::mem::take(&mut self.held) {
            spool::release(caller, content, None).await;
        }
    }
}

/// What the history has under this id.
async fn earlier_job(caller: &mut Caller, agent: &Name, id: &CommandId) -> Result<Option<Job>> {
    let request = |after| verbs::Jobs {
        id: Some(id.to_string()),
        agent: Some(agent.clone()),
        own: true,
        without_output: true,
        after,
        ..Default::default()
    };
    match all_pages(caller, request).await {
        Ok(jobs) => Ok(jobs
            .into_iter()
            .find(|job| job.reply.id.as_ref() == Some(id))),
        Err(unanswered) if matches!(unanswered.kind, AskError::Declined(_)) => Ok(None),
        Err(unanswered) => Err(unanswered.into()),
    }
}

/// Fetches the file of a `get` that has succeeded, and makes the outcome say so.
async fn collect(tracker: &mut Tracker, outcome: &mut Outcome, destination: &Destination) {
    let printed = std::mem::take(&mut outcome.reply.stdout);

    let Outcome { agent, reply, .. } = &*outcome;
    let fetch = async |caller: &mut Caller| {
        let content = String::from_utf8_lossy(&printed.0)
            .trim()
            .parse()
            .context("the job's result names no file")?;
        let job = (agent, reply.id.as_ref().context("the job has no id")?);
        let to_print = destination
            .receive(content, async |draft| {
                spool::download(caller, job, draft, content).await
            })
            .await?;
        spool::release(caller, content, Some(job)).await;
        if let Some(file) = to_print {
            terminal::copy_out(file);
        }
        anyhow::Ok(content)
    };
    match tracker.unless_interrupted(fetch).await {
        Some(Ok(content)) => outcome.reply.stdout.0 = destination.receipt(content).into(),
        failure => {
            let error = failure
                .and_then(Result::err)
                .unwrap_or(anyhow!("Ctrl-C came first"));
            let id = terminal::shell_word(outcome.reply.id.as_deref().unwrap_or_default());
            let error = match Exit::of_error(&error) {
                Exit::NeverRan => error,
                _ => error.hint(format!("the same line with --id {id} goes on with it")),
            };
            terminal::note(report::render(&error.context("cannot collect the file")).trim_end());
            outcome.flaw = Some(Flaw::Uncollected);
        }
    }
}
