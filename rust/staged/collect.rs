//! The last step of a call: make the results from the parcels that the tickets name.

use super::ticket::{self, TICKET_LEN, Ticket};
use super::world::Device;
use super::{Outcome, Request, gate, hosts, order, parcel};
use crate::core::tensor::{DType, Shape, Tensor, TensorMut};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Participant, check_mesh};
use crate::ffi::Deferred;
use crate::peers::Segment;
use crate::{Result, ensure};

pub(super) fn serve(
    device: &Device<'_>,
    request: &Request,
    _site: u64,
    call: &mut Deferred,
) -> Result<Outcome> {
    let (world, config) = (device.world, &request.config);
    let (operands, results) = call.tensors()?;
    let table = Shape::new(DType::I32, &[config.num_devices(), TICKET_LEN]);
    ensure!(
        operands
            .get(1)
            .is_some_and(|tickets| *tickets.shape == table),
        "the second operand is not the tickets of the mesh"
    );
    let tickets = operands[1].bytes.chunks_exact(size_of::<Ticket>());
    let tickets: Vec<Ticket> = tickets.map(bytemuck::pod_read_unaligned).collect();
    let own = &tickets[request.mesh_idx];
    ensure!(
        own.device == device.idx as u64,
        "the tickets are not in the order of the mesh"
    );
    if (0..).zip(&tickets).any(|(idx, t)| t.mesh_idx != idx) {
        return Err(order::mixed_up());
    }
    let sites = tickets
        .iter()
        .map(|t| ((t.device, t.run_id), t.site))
        .collect();
    let mut state = device.gate.lock();
    state
        .order
        .check(request.launch.run_id(), own.site, sites)?;
    drop(state);
    let processes = tickets
        .iter()
        .map(|ticket| world.process_of(ticket.device as usize));
    world.heap.connect(processes.collect::<Result<Vec<_>>>()?)?;

    gate::remember(device, own.site, &tickets);
    let posts = tickets.iter().map(|t| (t.device as usize, t.seq, t.floor));
    let abandoned = device
        .ledger
        .lock()
        .collect(own.seq, &posts.collect::<Vec<_>>());
    parcel::free(world, abandoned)?;
    let outcome = match ticket::check(config, &tickets) {
        Ok(()) => exchange(device, request, &tickets, &operands[2..], results)?,
        Err(error) => {
            // Nobody reads any parcel, and the next call may need the room.
            if own.has_parcel() {
                let (own_idx, num_readers) = (world.heap.own_idx(), request.readers().len());
                world
                    .board()
                    .release(own_idx, &own.parcel, num_readers as _)?;
            }
            Outcome::Shared(error)
        }
    };
    if own.has_mailbox() {
        if matches!(outcome, Outcome::Shared(_))
            && tickets.iter().all(Ticket::has_mailbox)
            && hosts::locate(device, &tickets)?.num_hosts() > 1
        {
            hosts::mailbox::settle(device, request, &tickets)?;
        }
        world
            .board()
            .release(world.heap.own_idx(), &own.mailbox, 1)?;
    }
    Ok(outcome)
}

/// Writes the results, and releases the parcels that this device has read.
fn exchange(
    device: &Device<'_>,
    request: &Request,
    tickets: &[Ticket],
    operands: &[Tensor<'_>],
    results: Vec<TensorMut<'_>>,
) -> Result<Outcome> {
    let (world, readers) = (device.world, &tickets[request.readers()]);
    let mut here = Vec::new();
    for ticket in readers {
        let window = world
            .heap
            .window(world.process_of(ticket.device as usize)?)?;
        here.extend(window.mapped().map(|segment| (segment, ticket)));
    }
    let num_remote = readers.len() - here.len();
    let outcome = if num_remote == 0 {
        pull(request, operands, results, &here)?
    } else {
        let topology = hosts::locate(device, readers)?;
        hosts::pull(device, request, tickets, topology, (operands, results))?
    };
    for (segment, ticket) in here {
        parcel::check_stamp(segment, &ticket.parcel)?;
        // Those on other hosts have had their rows from this device.
        let is_own = ticket.device == device.idx as u64;
        let num_readers = if is_own { 1 + num_remote } else { 1 };
        let process = world.process_of(ticket.device as usize)?;
        world
            .board()
            .release(process, &ticket.parcel, num_readers)?;
    }
    Ok(outcome)
}

/// Writes the results. This device's own rows are read from its operands.
fn pull(
    request: &Request,
    operands: &[Tensor<'_>],
    results: Vec<TensorMut<'_>>,
    peers: &[(&Segment, &Ticket)],
) -> Result<Outcome> {
    let Request { verb, config, .. } = *request;
    let participant = Participant::new(verb, config, request.place(), operands)?;
    let own = participant.offer()?;
    let own_idx = request.mesh_idx - request.readers().start;
    let offers = peers.iter().enumerate().map(|(idx, (segment, ticket))| {
        if idx == own_idx {
            return Ok(own.clone());
        }
        // SAFETY: the caller releases the parcels after this function has returned.
        unsafe { parcel::open(segment, &ticket.parcel, &own) }
    });
    let offers = offers.collect::<Result<Vec<_>>>()?;
    finish(request, &participant, &offers, results)
}

/// Writes the results from the offers of all readers.
pub(super) fn finish(
    request: &Request,
    participant: &Participant<'_>,
    offers: &[Offer<'_>],
    results: Vec<TensorMut<'_>>,
) -> Result<Outcome> {
    if let Err(error) = check_mesh(request.verb, &request.config, offers) {
        return Ok(Outcome::Shared(error));
    }
    let first = request.mesh_idx - request.place().rank - request.readers().start;
    let group = &offers[first..][..request.config.num_ranks];
    let mut tasks = Tasks::default();
    participant.pull(group, results, &mut tasks)?;
    tasks.run().map(|()| Outcome::Done)
}
