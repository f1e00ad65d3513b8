//! The ranks of this process. Their offers are their operands, so each row is copied once.

use crate::Result;
use crate::core::tensor::{Tensor, TensorMut};
use crate::core::verb::{Terms, Verb};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Participant, route};

/// The buffers of one rank.
pub struct Part<'a> {
    /// Its position in the mesh.
    pub device_idx: usize,
    /// The operands that [`Verb`] lists, after `place`.
    pub operands: Vec<Tensor<'a>>,
    /// The results that [`Verb`] lists.
    pub results: Vec<TensorMut<'a>>,
}

/// A rank of this process whose results have yet to be written.
pub(super) type Rank<'a, 'b> = (&'a Participant<'a>, Part<'b>);

/// Checks each of `parts`.
pub(super) fn participants<'a, 'b: 'a>(
    terms: &'a Terms,
    parts: &[Part<'b>],
) -> Result<Vec<Participant<'a>>> {
    let check = |part: &Part<'b>| {
        let participant = Participant::new(terms, part.device_idx, &part.operands, &part.results);
        participant.map_err(|error| error.on(terms.config.place(part.device_idx)))
    };
    parts.iter().map(check).collect()
}

/// The offer of each device of the mesh. Those of other processes are empty.
pub(super) fn offers<'a>(
    terms: &Terms,
    participants: &'a [Participant<'a>],
) -> Result<Vec<Offer<'a>>> {
    let mut offers = vec![Offer::new(); terms.config.num_devices()];
    for participant in participants {
        let place = terms.config.place(participant.device_idx);
        offers[participant.device_idx] = participant.offer().map_err(|error| error.on(place))?;
    }
    Ok(offers)
}

/// Writes the results of `ranks` on all cores, from the offers of the mesh.
pub(super) fn pull<'a, 'b: 'a>(
    ranks: impl IntoIterator<Item = Rank<'a, 'b>>,
    offers: &'a [Offer<'a>],
) -> Result<()> {
    let mut ranks = ranks.into_iter().peekable();
    let Some(terms) = ranks.peek().map(|(participant, _)| participant.terms) else {
        return Ok(());
    };
    let agreement = (terms.verb == Verb::Route).then(|| route::agree(&terms.config, offers));
    let (agreement, mut tasks) = (agreement.transpose()?, Tasks::default());
    for (participant, part) in ranks {
        match &agreement {
            Some(agreement) => route::pull(participant, agreement, part.results, &mut tasks)?,
            None => participant.pull(&offers[participant.group()], part.results, &mut tasks)?,
        }
    }
    tasks.run()
}
