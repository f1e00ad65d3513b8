//! The results of one rank's route.

use super::trim::for_each_kept;
use super::{Agreement, NOWHERE, Slot};

/// The tables of one rank. The last three are empty unless the route reports.
pub struct Tables<'a> {
    /// The rows of each local bucket, with its padding, after drops.
    pub group_sizes: &'a mut [i32],
    /// The sum of `group_sizes`.
    pub num_rows: &'a mut i32,
    /// What `num_rows` would be with no limit, held to the largest int32.
    pub demand: &'a mut i32,
    /// For each row, `source_rank * num_tokens + token`, or -1.
    pub source: &'a mut [i32],
    /// For each row, its local bucket, or -1.
    pub expert: &'a mut [i32],
    /// Where each of this rank's slots goes.
    pub slots: &'a mut [Slot],
    /// The queue of each bucket of each rank of the expert group, or -1.
    pub layout: &'a mut [i32],
    /// The length of each queue.
    pub totals: &'a mut [i32],
    /// 1 if no device of the mesh has met a fault, else 0; and the largest demand of any.
    pub status: &'a mut [i32],
}

impl Tables<'_> {
    /// Writes them in full for the device at `device_idx` of the mesh, in time linear in its slots,
    /// its capacity, and ranks × buckets.
    pub fn fill(mut self, agreement: &Agreement<'_>, device_idx: usize, num_tokens: usize) {
        self.receive(agreement, device_idx, num_tokens);
        self.send(agreement, device_idx);

        let config = &agreement.config;
        let group_idx = device_idx / config.num_ranks;
        let first_bucket = group_idx * config.num_ranks * config.num_local_buckets();
        for (out, bucket) in self
            .layout
            .iter_mut()
            .zip(&agreement.buckets[first_bucket..])
        {
            *out = bucket.queue.map_or(-1, |queue| queue as i32);
        }
        for (out, &total) in self.totals.iter_mut().zip(&agreement.totals[group_idx]) {
            *out = total as i32;
        }
        if let [is_ok, peak] = self.status {
            *is_ok = agreement.is_ok.into();
            *peak = saturate(agreement.demands.iter().copied().max().unwrap_or(0));
        }
    }

    /// Writes the tables that describe this device's receive buffer.
    fn receive(&mut self, agreement: &Agreement<'_>, device_idx: usize, num_tokens: usize) {
        let config = &agreement.config;
        let senders = &agreement.tallies[device_idx - device_idx % config.num_ranks..];
        self.source.fill(-1);
        self.expert.fill(-1);
        let mut first_row = 0;
        for local in 0..config.num_local_buckets() {
            let (idx, mut row) = (device_idx * config.num_local_buckets() + local, first_row);
            for (sender, share) in agreement.shares(idx).into_iter().enumerate() {
                let (tally, base) = (&senders[sender], (sender * num_tokens) as i32);
                for_each_kept(share.entries, share.num_kept, tally.priorities, |entry| {
                    self.source[row] = base + tally.tokens[entry];
                    row += 1;
                });
            }
            self.expert[first_row..row].fill(local as i32);
            self.group_sizes[local] = agreement.sizes[idx] as i32;
            first_row += agreement.sizes[idx];
        }
        *self.num_rows = first_row as i32;
        *self.demand = saturate(agreement.demands[device_idx]);
    }

    /// Writes `slots`, which says where this device's tokens go.
    fn send(&mut self, agreement: &Agreement<'_>, device_idx: usize) {
        let (config, own) = (&agreement.config, &agreement.tallies[device_idx]);
        let (first, num_local) = (
            device_idx - device_idx % config.num_ranks,
            config.num_local_buckets(),
        );
        let mut positions = vec![0; config.num_queues()];
        for tally in &agreement.tallies[first..device_idx] {
            tally.add_to(&mut positions);
        }
        let mut destinations = vec![NOWHERE; own.tokens.len()];
        for rank in 0..config.num_ranks {
            let mut first_row = 0;
            for idx in (first + rank) * num_local..(first + rank + 1) * num_local {
                let Some(queue) = agreement.buckets[idx].queue else {
                    continue;
                };
                let share = agreement.share(idx, device_idx, queue, positions[queue]);
                let mut row = first_row + share.offset;
                for_each_kept(share.entries, share.num_kept, own.priorities, |entry| {
                    destinations[entry] = [rank as i32, row as i32];
                    row += 1;
                });
                first_row += agreement.sizes[idx];
            }
        }
        for (slot, &entry) in self.slots.iter_mut().zip(own.entries) {
            *slot = destinations.get(entry as usize).copied().unwrap_or(NOWHERE);
        }
    }
}

fn saturate(num_rows: usize) -> i32 {
    num_rows.try_into().unwrap_or(i32::MAX)
}
