"""What a skeleton's shape says about its factors and its symmetry."""

import numpy as np

from graphkiln.runtime.items.skeleton import Skeleton

_LIMB = 3  # A branch with fewer joints, such as a thumb, stays with its parent.


def body_parts(skeleton: Skeleton) -> list[list[int]]:
    """A factor for each limb, the spine and the head, with the joint that it hangs from; and one for the whole body.

    These factors are graphkiln's choice, not the FGNN paper's.
    """
    parents, size = skeleton.parents, np.ones(len(skeleton.parents), int)
    for joint in range(len(parents) - 1, 0, -1):
        size[parents[joint]] += size[joint]
    limbs = np.bincount(np.array(parents)[1:][size[1:] >= _LIMB], minlength=len(parents))
    parts: list[list[int]] = []
    part_of: dict[int, int] = {}
    for joint, parent in list(enumerate(parents))[1:]:
        if parent == 0 or (limbs[parent] > 1 and size[joint] >= _LIMB):
            part_of[joint] = len(parts)
            parts.append([parent])
        else:
            part_of[joint] = part_of[parent]
        parts[part_of[joint]].append(joint)
    return [*parts, [part[(len(part) + 1) // 2] for part in parts]]


def bones(skeleton: Skeleton) -> list[list[int]]:
    """A factor for each bone: the pairwise baseline."""
    return [[parent, joint] for joint, parent in enumerate(skeleton.parents) if joint]


def mirror_partners(skeleton: Skeleton) -> list[int] | None:
    """Each joint's twin across the plane x = 0, or None if the rest pose is not symmetric about it."""
    parents, rest = np.array(skeleton.parents), skeleton.positions(np.zeros((len(skeleton.parents), 3)))
    centre = rest.copy()  # Summed over each joint's subtree, which tells apart joints that lie at one point.
    for joint in range(len(parents) - 1, 0, -1):
        centre[parents[joint]] += centre[joint]
    partner = [0]
    for joint in range(1, len(parents)):
        candidates = np.flatnonzero(parents == partner[parents[joint]])
        if not len(candidates):
            return None
        partner.append(
            int(candidates[np.linalg.norm(centre[candidates] - centre[joint] * [-1, 1, 1], axis=1).argmin()])
        )
    symmetric = np.abs(rest[partner] * [-1, 1, 1] - rest).max() < 0.05 * np.ptp(rest)
    return partner if symmetric and sorted(partner) == list(range(len(parents))) else None
