//! Gives a model its feeds: straight from the samples, or from decoding what the fp32 encoder makes of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::generated::generated_rows;
use super::staged::OpenModel;
use crate::decoding::{Encoded, GreedyDecoder, PartRole, PartRunner};
use crate::digest::Digest;
use crate::engine::inputs::{
    ArtifactStorage, Decoding, GroupShare, ModelPart, SampleGroup, SampleSet,
};
use crate::engine::session::Session;
use crate::runtime::{Feed, Purpose, Tensor, named};
use crate::samples::{Enough, InputSpec, Labels, Split, for_each_sample};
use crate::store::RecordKind;

/// The one input of an encoder that its decoder takes too.
const MASK: &str = "attention_mask";

/// What one run of a model gets.
pub struct Feeds {
    pub tensors: Vec<Tensor>,
    pub labels: Option<Labels>,
    /// The share of its rows that are samples. Those after them only fill up a fixed batch.
    pub batch_share: f64,
    /// Its file, and its row, line or decoding step there.
    pub origin: String,
}

/// The encoder's outputs wait in the cache, since an op may go through its samples many times.
#[derive(Default, Serialize, Deserialize)]
struct EncodedSamples {
    /// One for each sample: its outputs, and then its mask if it has one.
    blobs: Vec<Digest>,
    origins: Vec<String>,
    output_count: usize,
}

/// Under a limit, each form of a list gets an equal share of what the earlier ones have left.
pub fn for_each_feed(
    session: &Session,
    samples: &SampleSet,
    inputs: &[InputSpec],
    mut visit: impl FnMut(Feeds) -> Result<()>,
) -> Result<()> {
    let groups = samples.groups();
    let mut count = 0;
    for (index, group) in groups.iter().enumerate() {
        let mut share = samples.share;
        if share.limit != usize::MAX {
            share.limit = (share.limit - count).div_ceil(groups.len() - index);
        }
        if share.limit == 0 {
            break;
        }
        for_each_in_group(session, group, share, inputs, &mut |feeds| {
            count += 1;
            visit(feeds)
        })?;
    }
    Ok(())
}

fn for_each_in_group(
    session: &Session,
    samples: &SampleGroup,
    share: GroupShare,
    inputs: &[InputSpec],
    visit: &mut dyn FnMut(Feeds) -> Result<()>,
) -> Result<()> {
    if let Some(decoding) = samples.fed_by_decoding() {
        return for_each_decoding_step(session, samples, share, decoding, visit);
    }
    let mut split = Split::Odd;
    samples.read(session, |mut files| {
        files.limit = share.reach();
        files.generated_rows = generated_rows(session, samples, &files)?;
        for_each_sample(&files, inputs, |sample| {
            split = split.other();
            if share.half.is_some_and(|half| half != split) {
                return Ok(());
            }
            let pairs = inputs.iter().zip(&sample.inputs);
            let tensors = pairs.map(|(input, array)| Feed::from_array(input, array));
            visit(Feeds {
                tensors: tensors.collect::<Result<_>>()?,
                labels: sample.labels,
                batch_share: sample.batch_share,
                origin: sample.origin,
            })
        })
    })
}

/// How many samples the encoder gets. `None` unless the model is fed by decoding, which makes many feeds of each.
pub fn count_encoded(session: &Session, samples: &SampleSet) -> Result<Option<usize>> {
    let mut count = None;
    for group in samples.groups() {
        if let Some(decoding) = group.fed_by_decoding() {
            let encoded = encoded_samples(session, group, samples.share, decoding)?;
            *count.get_or_insert(0) += encoded.blobs.len();
        }
    }
    Ok(count)
}

fn for_each_decoding_step(
    session: &Session,
    samples: &SampleGroup,
    share: GroupShare,
    decoding: &Decoding,
    visit: &mut dyn FnMut(Feeds) -> Result<()>,
) -> Result<()> {
    // Each sample has a step at least, so the limit on steps also bounds what is encoded.
    let encoded = encoded_samples(session, samples, share, decoding)?;
    let mut decoders = BTreeMap::new();
    for (role, part) in &decoding.parts {
        if *role != PartRole::Encoder {
            decoders.insert(*role, open_part(session, part, Purpose::Deploy(1))?);
        }
    }
    let greedy = samples.read(session, |files| {
        GreedyDecoder::new(&files, &decoding.options, decoding.parts.keys().copied())
    })?;

    let mut count = 0;
    let mut decode_all = || {
        for (blob, origin) in encoded.blobs.iter().zip(&encoded.origins) {
            let mut outputs = Tensor::decode_all(&session.store.read(*blob)?)?;
            let feeds = outputs.split_off(encoded.output_count);
            let count_before = count;
            let mut observe = |role: PartRole, feeds: &[Tensor]| {
                if role == decoding.own {
                    count += 1;
                    visit(Feeds {
                        tensors: feeds.to_vec(),
                        labels: None,
                        batch_share: 1.0,
                        origin: format!("{origin}, step {}", count - count_before),
                    })?;
                }
                ensure!(count < share.limit, Enough);
                Ok(())
            };
            let mut parts = PartRunner {
                models: decoders
                    .iter_mut()
                    .map(|(role, open)| (*role, &mut open.model))
                    .collect(),
                observe: &mut observe,
            };
            greedy
                .transcribe(&mut parts, &Encoded { feeds, outputs })
                .with_context(|| format!("with the sample {origin}"))?;
        }
        Ok(())
    };
    Enough::allow(decode_all())?;
    let own = &decoding.parts[&decoding.own].name;
    ensure!(
        count > 0,
        "decoding the samples never ran `{own}`; check the encoder's feeds with `qbuild samples`"
    );
    Ok(())
}

fn encoded_samples(
    session: &Session,
    samples: &SampleGroup,
    share: GroupShare,
    decoding: &Decoding,
) -> Result<EncodedSamples> {
    let encoder = &decoding.parts[&PartRole::Encoder];
    let samples = samples.for_encoder();
    let runtime = session.runtime()?.digest();
    let names = Vec::from_iter(samples.files.iter().map(|file| &file.shown));
    let key = Digest::of_json(&(
        "encoded",
        runtime,
        encoder.model.digest,
        samples.digest(share)?,
        names,
    ))?;
    let recall = || {
        let found: EncodedSamples = session.find_local(RecordKind::Measurements, key)?;
        found
            .blobs
            .iter()
            .all(|blob| session.store.is_sound(*blob))
            .then_some(found)
    };
    if let Some(found) = recall() {
        return Ok(found);
    }
    let task = format!("the outputs of {}", encoder.name);
    let _lock = session.lock(key, &task)?;
    // Another step may have encoded them while this one waited.
    if let Some(found) = recall() {
        return Ok(found);
    }

    let mut open = open_part(session, encoder, Purpose::Observe)?;
    let inputs = open.model.inputs.clone();
    let mut encoded = EncodedSamples::default();
    let visit: &mut dyn FnMut(Feeds) -> Result<()> = &mut |feeds| {
        let mut tensors = open.model.run(&feeds.tensors)?;
        encoded.output_count = tensors.len();
        tensors.extend(named(&feeds.tensors, MASK).cloned());
        encoded
            .blobs
            .push(session.store.put(&Tensor::encode_all(&tensors)?)?);
        encoded.origins.push(feeds.origin);
        Ok(())
    };
    for_each_in_group(session, &samples, share, &inputs, visit)
        .with_context(|| format!("cannot run the encoder `{}`", encoder.name))?;
    session.keep(RecordKind::Measurements, key, &encoded)?;
    Ok(encoded)
}

fn open_part<'a>(
    session: &'a Session<'a>,
    part: &'a ModelPart,
    purpose: Purpose,
) -> Result<OpenModel<'a>> {
    let graph = session.store.read(part.model.digest)?;
    OpenModel::new(ArtifactStorage::new(session, &part.model), &graph, purpose)
        .with_context(|| format!("cannot decode the samples with `{}`", part.name))
}
