"""
A map of where real steps have led, over the columns of the state that take many steps to change.

Those columns, which move both ways but never far in one step, are the *place*. Landmarks are spread over the real
places, a few steps apart. There is no map if the place has one column or too many, or if its landmarks do not join up.
"""

import torch as th

# A column is part of the *place* if it moves both ways, but never by more than this many standard deviations a step.
_LONGEST_STEP = 0.05
_MAX_PLACE_COLUMNS = 16
_MAX_LANDMARKS = 512
# A map in many pieces says little about where one cannot go.
_CONNECTED_SHARE = 0.8
# Lengths on the map are counted in the longest real steps.
_SPACING = 5.0
_BORDER_WIDTH = 3.0
_MARGIN = 2.0
# In spacings by road: the landmarks that can be headed for, and those that one step can lead to.
_SIGHT = 2.4
_REACH = 6.0


class RouteMap:
    """
    Landmarks among the real places, joined by a road where a real state lies on the border between two.

    :param state: Real states
    :param longest_step: For each column of the place, the most that it changes in a step; 0 for other columns
    """

    def __init__(self, state: th.Tensor, longest_step: th.Tensor) -> None:
        self.is_place = longest_step > 0
        #: From states to places.
        self.projection = th.diag(1 / longest_step)[:, _without_repeats(state, self.is_place)]
        places = state @ self.projection
        rows, self._spacing = _spread_out(places)
        #: The real state at each landmark.
        self.states = state[rows]
        self._landmarks = places[rows]
        #: The length of the shortest road between any two landmarks.
        self.distances = self._shortest_roads(places)
        self._out_of_sight = th.where(self.distances > _SIGHT * self._spacing, th.inf, 0.0)
        nearest = self.locate(state)[:, None].expand_as(state)
        low, high = (self.states.scatter_reduce(0, nearest, state, end) for end in ("amin", "amax"))
        margin = th.where(self.is_place, _MARGIN * longest_step, th.inf)
        self._low, self._high = low - margin, high + margin

    @classmethod
    def of(cls, state: th.Tensor, next_state: th.Tensor) -> "RouteMap | None":
        """The map of these real steps; None if no column is slow, or the places that were visited do not join up."""
        least, most = (next_state - state).aminmax(dim=0)
        longest = th.maximum(most, -least)
        is_place = (least < 0) & (most > 0) & (longest <= _LONGEST_STEP)
        # A line has no way round anything, and an angle that keeps turning would lead the explorer on for ever.
        if not 0 < is_place.sum() <= _MAX_PLACE_COLUMNS or len(_without_repeats(state, is_place)) < 2:
            return None
        routes = cls(state, longest * is_place)
        return routes if routes.distances.isfinite().float().mean() >= _CONNECTED_SHARE else None

    def locate(self, state: th.Tensor) -> th.Tensor:
        """The number of the nearest landmark."""
        return self._gaps(state.detach()).min(dim=1).indices

    def confine(self, state: th.Tensor, next_state: th.Tensor, is_open: th.Tensor) -> th.Tensor:
        """
        ``next_state``, less any move further off the map or across a gap that no real step has crossed.

        Each column is stopped by itself, so a step slides along an edge: a dead stop leaves no slope to learn from.

        :param is_open: The landmarks at which the map may be left
        """
        here, there = self.locate(th.cat([state, next_state])).chunk(2)
        inside = next_state.clamp(self._low[there].minimum(state), self._high[there].maximum(state))
        jumps = self.distances[here, there] > _REACH * self._spacing
        return th.where(jumps[:, None] & self.is_place, state, th.where(is_open[there, None], next_state, inside))

    def road_ahead(self, state: th.Tensor, lengths: th.Tensor, *, leads_on: bool = False) -> th.Tensor:
        """
        How far each state has to go, by way of the best landmark in sight.

        :param lengths: That of the road from each landmark: one row, or one for each state
        :param leads_on: Whether the road goes on outwards from its last landmarks, where its length is negative
        """
        gaps = self._gaps(state)
        gap, nearest = gaps.min(dim=1)
        road = (gaps + (lengths + self._out_of_sight[nearest])).min(dim=1).values
        return th.where(lengths[nearest] == 0, -gap, road) if leads_on else road

    def _gaps(self, state: th.Tensor) -> th.Tensor:
        return th.cdist(state @ self.projection, self._landmarks)

    def _shortest_roads(self, places: th.Tensor) -> th.Tensor:
        lengths = th.cdist(self._landmarks, self._landmarks)
        gaps, nearest = th.cdist(places, self._landmarks).topk(min(2, len(lengths)), largest=False)
        on_border = gaps[:, -1] - gaps[:, 0] <= _BORDER_WIDTH
        distances = th.full_like(lengths, th.inf).fill_diagonal_(0.0)
        # A state that is near both landmarks cannot have a wall between them. Other borders only mend gaps in the data.
        for rows in (on_border & (gaps[:, -1] <= self._spacing), on_border):
            one, other = nearest[rows][:, [0, -1]].T
            is_new = distances[one, other].isinf()
            one, other = one[is_new], other[is_new]
            distances[one, other] = distances[other, one] = lengths[one, other]
            for via in th.cat([one, other]).unique().tolist():
                th.minimum(distances, distances[:, via, None] + distances[via], out=distances)
        return distances


def _without_repeats(state: th.Tensor, chosen: th.Tensor) -> th.Tensor:
    """The numbers of the chosen columns, each once: a goal env shows its position twice."""
    columns = chosen.nonzero()[:, 0]
    is_repeat = (th.cdist(state.T[columns], state.T[columns], p=th.inf) < 1e-4).tril(-1).any(dim=1)
    return columns[~is_repeat]


def _spread_out(places: th.Tensor) -> tuple[list[int], float]:
    """Rows chosen by farthest-point sampling, and a distance within which every place has one."""
    rows, gaps = [0], (places - places[0]).norm(dim=1)
    while len(rows) < _MAX_LANDMARKS and gaps.max() > _SPACING:
        rows.append(int(gaps.argmax()))
        gaps = gaps.minimum((places - places[rows[-1]]).norm(dim=1))
    return rows, max(float(gaps.max()), _SPACING)
