//! Sending a file to the spool and fetching one from it, a piece at a time.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use anyhow::{Context, Result, ensure};
use roost_proto::{
    Blob, Content,
    content::{MAX_PIECE_BYTES, Step, Stepped},
};
use tokio::time::Instant;

use crate::{Damaged, Pace, Partial, blocking};

/// The way to the fleet service's copy of one content.
pub trait Spool {
    /// `None` if no answer has come, and it is worth another try.
    fn ask(&mut self, step: Step) -> impl Future<Output = Result<Option<Stepped>>>;

    /// How large a message's payload may be.
    fn max_bytes(&self) -> usize;

    /// So much of the content has crossed.
    fn progress(&mut self, bytes: u64);
}

struct Paced<'a, S> {
    spool: &'a mut S,
    pace: Pace,
}

impl<'a, S: Spool> Paced<'a, S> {
    fn new(spool: &'a mut S) -> Self {
        Self {
            spool,
            pace: Pace::new(MAX_PIECE_BYTES),
        }
    }

    fn piece_bytes(&self) -> usize {
        self.pace.bytes().min(self.spool.max_bytes())
    }

    async fn ask(&mut self, step: Step) -> Result<Option<Stepped>> {
        let sent = match &step {
            Step::Write { data, .. } => data.0.len(),
            _ => 0,
        };
        let asked = Instant::now();
        let answer = self.spool.ask(step).await?;
        match &answer {
            Some(answer) => self.pace.note(sent + answer.data.0.len(), asked.elapsed()),
            None => self.pace.note_loss(),
        }
        Ok(answer)
    }

    async fn fetch(&mut self, offset: u64) -> Result<Vec<u8>> {
        loop {
            let max_bytes = self.piece_bytes();
            if let Some(Stepped { data, .. }) = self.ask(Step::Read { offset, max_bytes }).await? {
                ensure!(!data.0.is_empty(), "the broker's copy is cut short");
                return Ok(data.0);
            }
        }
    }
}

/// Sends what the spool lacks.
pub async fn upload(spool: &mut impl Spool, file: Arc<File>, content: Content) -> Result<()> {
    let mut paced = Paced::new(spool);
    // `None` while it is not known.
    let mut stored = None;
    while stored != Some(content.bytes) {
        let offset = stored.unwrap_or(0);
        let length = stored.map_or(0, |stored| {
            content
                .bytes
                .saturating_sub(stored)
                .min(paced.piece_bytes() as u64)
        });
        let file = file.clone();
        let data = blocking(move || {
            let mut data = vec![0; length as usize];
            file.read_exact_at(&mut data, offset).map(|()| Blob(data))
        });
        let data = data
            .await
            .context("the file cannot be read to its end; has it changed?")?;
        stored = paced
            .ask(Step::Write { offset, data })
            .await?
            .map(|it| it.stored);
        if let Some(stored) = stored {
            paced.spool.progress(stored);
        }
    }
    Ok(())
}

/// Fetches what the draft lacks, checks it and makes it durable.
pub async fn download(spool: &mut impl Spool, draft: File, content: Content) -> Result<()> {
    let partial = blocking(move || Partial::open(draft, content)).await?;
    let has_resumed = partial.bytes() > 0;
    let mut paced = Paced::new(spool);
    match complete(&mut paced, partial, content).await? {
        // A power cut may have left anything in the draft.
        (emptied, Err(error)) if has_resumed && error.is::<Damaged>() => {
            complete(&mut paced, emptied, content).await?.1
        }
        (_, checked) => checked,
    }
}

/// Each piece is written while the next is on its way.
async fn complete(
    paced: &mut Paced<'_, impl Spool>,
    mut partial: Partial,
    content: Content,
) -> Result<(Partial, Result<()>)> {
    let mut piece = Vec::new();
    while !partial.is_full() {
        let fetched = partial.bytes() + piece.len() as u64;
        paced.spool.progress(fetched);
        let next = async {
            match fetched < content.bytes {
                true => paced.fetch(fetched).await,
                false => Ok(Vec::new()),
            }
        };
        let written = blocking(move || partial.append(&piece).map(|()| partial));
        (piece, partial) = tokio::try_join!(next, written)?;
    }
    Ok(blocking(move || {
        let checked = partial.finish();
        (partial, checked)
    })
    .await)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;
    use crate::content_of;

    /// It loses requests and answers.
    struct Lossy {
        copy: Vec<u8>,
        carried: usize,
        rng: fastrand::Rng,
    }

    impl Spool for Lossy {
        async fn ask(&mut self, step: Step) -> Result<Option<Stepped>> {
            let mut data = Vec::new();
            match step {
                _ if self.rng.u8(..10) == 0 => return Ok(None),
                Step::Write { offset, data } if offset == self.copy.len() as u64 => {
                    self.copy.extend(data.0)
                }
                Step::Read { offset, max_bytes } => {
                    data.extend(self.copy[offset as usize..].iter().take(max_bytes))
                }
                _ => {}
            }
            let answer = Stepped {
                stored: self.copy.len() as u64,
                data: Blob(data),
            };
            let answer = Some(answer).filter(|_| self.rng.u8(..10) > 0);
            self.carried += answer.as_ref().map_or(0, |it| it.data.0.len());
            Ok(answer)
        }

        fn max_bytes(&self) -> usize {
            50_000
        }

        fn progress(&mut self, _: u64) {}
    }

    fn file_with(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file
    }

    #[tokio::test]
    async fn a_file_crosses_whole_from_wherever_it_had_got_and_a_damaged_start_is_fetched_again() {
        for seed in 0..24 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut bytes = vec![0; rng.usize(..400_000) >> rng.u8(..20)];
            rng.fill(&mut bytes);
            let content = content_of(&file_with(&bytes)).unwrap();
            let mut start = bytes[..rng.usize(..=bytes.len())].to_vec();
            let is_damaged = rng.bool() && !start.is_empty();
            let mut spool = Lossy {
                copy: start.clone(),
                carried: 0,
                rng,
            };
            upload(&mut spool, file_with(&bytes).into(), content)
                .await
                .unwrap();
            assert!(spool.copy == bytes);

            if is_damaged {
                start[0] ^= 1;
            }
            let draft = tempfile::NamedTempFile::new().unwrap();
            draft.as_file().write_all(&start).unwrap();
            download(&mut spool, draft.reopen().unwrap(), content)
                .await
                .unwrap();
            let mut got = Vec::new();
            draft.reopen().unwrap().read_to_end(&mut got).unwrap();
            assert!(got == bytes);
            assert_eq!(
                spool.carried,
                bytes.len() - start.len() + usize::from(is_damaged) * bytes.len()
            );

            spool.copy.iter_mut().for_each(|byte| *byte ^= 1);
            let fetched = download(&mut spool, file_with(b""), content).await;
            assert!(bytes.is_empty() || fetched.unwrap_err().is::<Damaged>());
        }
    }
}
