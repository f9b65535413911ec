"""Evolutionary search: vary the candidates that measured or look best, and let the cost model pick among them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from math import sqrt
from random import Random

from sketchtune.deadlines import NEVER, is_past
from sketchtune.space import Sketch
from sketchtune.space.mutate import cross
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.candidate import Candidate, Recipe, key_of
from sketchtune.tuner.makers import Maker
from sketchtune.tuner.mutators import Mutator, to_neighbour
from sketchtune.tuner.ranking import BuiltInRanker, Ranker
from sketchtune.tuner.resume import as_candidate
from sketchtune.tuner.strategy import Experience

# Work is counted in trees, and not timed where the time allows, so that a seed fixes the first batch.
PLANS_PER_TREE = 40  # candidates that planners describe in the time that one tree takes
LEAST_WORK, MOST_WORK = 2, 6  # for each candidate that is measured: in any case, and in idle time
FIRST_WORK = 24  # more for the first batch, while the workers start
UNMEASURED_WORK = 96  # where nothing will be measured: about a second's worth
GENERATION, GENERATION_TREES = 128, 4  # the most recipes between two rankings, and trees for each maker
SETTLED, FIRST_SETTLED = 1, 3  # generations of plans in a row that leave the best as they were: more would too

POPULATION = 128  # unmeasured candidates that are kept from round to round
ELITE = 12  # candidates that have offspring, of the measured ones and of the population
FIRST_DRAWS = 20  # evolution starts from this many random candidates, and from each sketch's usual one
FRESH_SHARE, CROSS_SHARE = 0.15, 0.15  # of the candidates after those are drawn at random, or have two parents
MAX_MISSES = 400  # recipes in a row that were rejected or known already: the space is taken to be used up
NEIGHBOURS = 6  # mutations of a new leader that are made for the very next batch
PLANNED_NEIGHBOURS = 5  # times as many, if they need no tree
USUAL_PLACE = 2  # in a batch, for the usual candidate of the first one's sketch; a guess builds about three
POLISH_FROM = 0.75  # of the budget, the search keeps to the leader's neighbours
ADAPTED = 3  # hints become candidates, up to three each: enough to fill their places in two batches
TRANSFERRED = 32  # hints teach the model

CROWDING = 0.03  # so the tenth best of a family ties with the best of one that is 30% slower
GREED = 3  # a sketch whose best looks twice as slow as the best of all is drawn 2^-3 as often
CURIOSITY = 0.3  # a candidate with none but untried decisions is picked as if it took this much less time
# Where the leader's neighbours are favoured, as if they were this much faster; in polishing, twice.
NEIGHBOUR_FACTOR = 1.3
SKETCH_FACTOR = 1.15  # one whose sketch has a place in the batch looks this much slower: the model errs across them
TWIN_FACTOR = 1.4  # one that looks just like a measured one, as if it took this much longer


class EvolutionarySearch:
    """The default `SearchStrategy`. It gives up looking for new candidates at the `deadline`."""

    def __init__(
        self,
        sketches: Sequence[Sketch],
        rng: Random,
        ranker: Ranker | None = None,
        deadline: float = NEVER,
        maker: Maker | None = None,
        mutators: Sequence[Mutator] = (to_neighbour,),
    ) -> None:
        self.sketches, self.rng, self.deadline, self.mutators = sketches, rng, deadline, mutators
        self.ranker, self.maker = ranker or BuiltInRanker(sketches[0].target), maker or Maker()
        self.rejections = self.maker.rejections
        self.leader: Candidate | None = None
        self.population: list[Candidate] = []  # the most promising first
        self._elite: list[Candidate] = []
        self._polishing = False  # then the search keeps to the leader's neighbours, while it has good ones
        self._backlog: Iterator[object] = iter(())  # each step teaches the model a record
        self._lessons: Iterator[object] = iter(())  # or a hint; those wait, since the first few would teach nothing
        self._spent: set[Hashable] = set()  # the keys and identities of those that were proposed, in this run or before
        self._known: set[Hashable] = set()  # the identities of all that were made
        self._has_dropped = False
        self._tried: Counter[Hashable] = Counter()  # the sketches, fingerprints and traits of the measured candidates
        self._drawn: Counter[Sketch] = Counter()
        self._with_usual = [sketch for sketch in sketches if sketch.planners or sketch.usual]
        self._begun: set[Sketch] = set()
        self._usual: dict[Sketch, Candidate] = {}
        self._repeats: Counter[Sketch] = Counter()  # draws that gave nothing new
        self._promise: dict[Sketch, float] = {}  # the best cost of all over the sketch's best
        self._work = self._idle_work = 0.0
        self._misses = self._settled = 0

    def resume(self, experience: Experience, deadline: float) -> None:
        """No earlier trial is proposed again. Records teach the model a few at a time, as candidates are made."""
        self._spent = {key_of(*trial) for trial in experience.tried}
        if experience.records:  # With the earlier run's seed, the search would begin by drawing its candidates again.
            self.rng.seed(self.rng.getrandbits(64) + max(record.id for record in experience.records))
        for hint in experience.hints[:ADAPTED]:
            if not (self.population and is_past(deadline)):
                self.add(adapt(hint, self.sketches, self.rng))
        earlier = filter(None, (as_candidate(record, self.sketches, self.maker) for record in experience.records))
        # Another processor's times would teach the model the wrong things.
        alike = [hint for hint in experience.hints if hint.target.processor == self.sketches[0].target.processor]
        self._backlog, self._lessons = map(self._learn, zip(earlier)), map(self.ranker.transfer, alike[:TRANSFERRED])

    def learn(self, measured: Sequence[Candidate], leader: Candidate | None) -> None:
        self.leader, self._settled = leader, 0
        if measured:
            self._learn(measured)

    def work(self) -> bool:
        return self._work < self._idle_work and self._settled < SETTLED and self._generation(self.deadline)

    def propose(self, count: int, deadline: float, used: float) -> list[Candidate]:
        if used >= POLISH_FROM and self.leader and not self._polishing:
            self._reconsider()
        self._polishing = used >= POLISH_FROM and self.leader is not None
        if self.leader and not is_past(deadline):
            wanted = (count if self._polishing else NEIGHBOURS) * (
                1 if self.ranker.needs_schedules or not self.leader.plans else PLANNED_NEIGHBOURS
            )
            self.add([self._mutation(self.leader, 1) for _ in range(wanted - len(self._neighbours()))], deadline)
        batch: list[Candidate] = []
        while not batch:
            self.evolve(LEAST_WORK * count + (0 if self._tried else FIRST_WORK), count, deadline)
            if not (picked := self.pick(count)):
                break
            batch = [candidate for candidate in picked if self.maker.may_build(candidate)]
            self._misses += 0 if batch else MAX_MISSES // 8
        if batch and not self._tried:
            batch[0].is_guess = True
        self._work, self._idle_work = 0, MOST_WORK * len(batch)
        return batch

    def evolve(self, work: int, count: int, until: float) -> None:
        """Go on until this much work was done since the last batch, and `count` candidates are at hand.

        At `until`, one is enough.
        """
        settled = SETTLED if self._tried else FIRST_SETTLED
        while (self._work < work and self._settled < settled) or len(self.population) < count:
            if (self.population and is_past(until)) or not self._generation(until):
                break
        if not self._work:
            self._rank()

    def add(self, recipes: Sequence[Recipe], deadline: float = NEVER) -> list[Candidate | None]:
        """Make candidates for the population. Seeds go ahead of the others, whatever the model thinks of them."""
        trees = sum(map(self._needs_tree, recipes))
        made = self.maker.make(recipes, self.rng, deadline, self._known)
        made = [candidate if candidate and self._may_rank(candidate) else None for candidate in made]
        self._work += trees + (len(recipes) - trees) / PLANS_PER_TREE
        if any(made):
            self.population += filter(None, made)
            self._rank()
        return made

    def pick(self, count: int) -> list[Candidate]:
        """Take the most promising out of the population, with a bonus for decisions that were not tried yet.

        The first place is the model's alone. Seeds and the leader's neighbours are favoured for some of the others, and
        neglected sketches for the last.
        """
        tried, batch, neighbours = self._tried.copy(), list[Candidate](), set(self._neighbours())
        families: Counter[Hashable] = Counter()
        untried = {c: sum([bits for trait, bits in c.traits.items() if trait not in tried]) for c in self.population}

        def score(candidate: Candidate) -> float:
            if candidate.seeded and not tried[candidate.fingerprint] and 0 < len(batch) <= count / 2:
                return 0
            novelty = sqrt(max(untried[candidate], 0) / (candidate.bits or 1)) if tried else 0
            cost = candidate.predicted * (TWIN_FACTOR if tried[candidate.fingerprint] else 1 - CURIOSITY * novelty)
            if self._polishing or len(batch) % 4 == 1:
                cost /= NEIGHBOUR_FACTOR ** (1 + self._polishing) if candidate in neighbours else 1
            elif len(batch) == count - 1:
                cost *= sqrt(1 + tried[candidate.sketch])
            return (
                cost
                * (1 + CROWDING * families[candidate.family])
                * (SKETCH_FACTOR if families[candidate.sketch] else 1)
            )

        for _ in range(min(count, len(self.population))):
            # The rules' own choice is a hedge against a program unlike any that the model knows.
            usual = self._usual.pop(batch[0].sketch, None) if len(batch) == USUAL_PLACE else None
            batch.append(best := usual if usual and usual.key not in self._spent else min(self.population, key=score))
            self.population = [candidate for candidate in self.population if candidate is not best]
            self._spent |= {best.key, best.identity}
            for trait in [trait for trait in best.traits if trait not in tried]:
                for candidate in self.population:
                    untried[candidate] -= candidate.traits.get(trait, 0)
            tried.update(_marks(best))
            families.update([best.family, best.sketch])
        return batch

    def _needs_tree(self, recipe: Recipe) -> bool:
        return self.ranker.needs_schedules or self.maker.needs_tree(recipe)

    def _may_rank(self, candidate: Candidate) -> bool:
        return candidate.key not in self._spent and (not self.ranker.needs_schedules or self.maker.is_valid(candidate))

    def _learn(self, candidates: Sequence[Candidate]) -> None:
        self.ranker.learn(candidates)
        for candidate in candidates:
            self._tried.update(_marks(candidate))
        ran = [candidate for candidate in (*self._elite, *candidates) if candidate.latency]
        self._elite = _leaders(ran, lambda candidate: candidate.latency or 0, ELITE)

    def _generation(self, deadline: float) -> bool:
        """Make and rank some more candidates, and say whether trying again is of any use."""
        if self._misses >= MAX_MISSES:
            if not self._has_dropped or len(self.population) >= POPULATION // 2:
                return False
            self._reconsider()
        for _ in zip(range(GENERATION_TREES), chain(self._backlog, self._lessons if self._spent else ())):
            pass
        recipes, trees, best = [], GENERATION_TREES * self.maker.width, self.population[:ELITE]
        has_plans = not self.ranker.needs_schedules and any(sketch.planners for sketch in self.sketches)
        for _ in range(GENERATION):
            recipe = self.maker.completed(self._vary(), self.rng)
            if (needs_tree := self._needs_tree(recipe)) <= trees:
                recipes.append(recipe)
                trees -= needs_tree
                self._drawn[recipe.sketch] += recipe.at_random
                self._begun.add(recipe.sketch)
            if not (trees or has_plans):
                break
        for recipe, child in zip(recipes, self.add(recipes, deadline)):
            self._misses = 0 if child else self._misses + 1
            if child and recipe.decisions is recipe.sketch.usual:
                self._usual[recipe.sketch] = child
            self._repeats[recipe.sketch] += recipe.at_random and not child
        is_idle = has_plans and trees and set(best[: ELITE // 3]) == set(self.population[: ELITE // 3])
        self._settled = self._settled + 1 if is_idle else 0
        return not is_past(self.deadline)

    def _vary(self) -> Recipe:
        rng = self.rng
        parents = rng.choice([self._elite, self.population[:ELITE]]) or self.population[:ELITE] or self._elite
        if unseen := next((s for s in self._with_usual if s not in self._begun), None):
            return Recipe(unseen, unseen.usual)
        if self._polishing and self.leader and self._misses < MAX_MISSES // 8:
            return self._mutation(self.leader, rng.choice([1, 1, 2]) if self.leader.plans else 1)
        is_early = self._drawn.total() < FIRST_DRAWS and not (self._elite or any(c.seeded for c in parents))
        if is_early or not parents or rng.random() < FRESH_SHARE:
            return self._draw()
        parent = parents[int(len(parents) * rng.random() ** 2)]  # the better, the likelier
        if rng.random() < CROSS_SHARE and (
            mates := [m for m in parents if m.sketch is parent.sketch and m is not parent]
        ):
            return Recipe(parent.sketch, cross(parent.sites, rng.choice(mates).sites, rng))
        return self._mutation(parent, rng.choice([1, 1, 2]))

    def _mutation(self, parent: Candidate, changes: int) -> Recipe:
        decisions = parent.decisions
        for mutator in self.rng.choices(self.mutators, k=changes):
            decisions |= mutator(parent, self.rng) or {}
        return Recipe(parent.sketch, decisions, parent=parent if changes == 1 else None)

    def _draw(self) -> Recipe:
        """A random candidate, likelier of a sketch that does well and has more to give."""

        def weight(sketch: Sketch) -> float:
            drawn = self._drawn[sketch]  # if seldom, it may just have been unlucky
            promise: float = self._promise.get(sketch, 1) ** min(drawn / 2, GREED)
            return sketch.weight * promise * (1 - min(self._repeats[sketch], drawn) / (drawn + 1))

        (sketch,) = self.rng.choices(self.sketches, list(map(weight, self.sketches)))
        return Recipe(sketch, {}, at_random=True)

    def _rank(self) -> None:
        if not self.population:
            return
        everyone = [*self.population, *self._elite]
        costs, best = self.ranker.predict(everyone).tolist(), dict[Sketch, float]()
        for candidate, cost in zip(everyone, costs):
            candidate.predicted = cost
            best[candidate.sketch] = min(cost, best.get(candidate.sketch, cost))
        least = min(costs)
        self._promise |= {sketch: max(least / cost, 1e-3) for sketch, cost in best.items()}
        leaders = _leaders(self.population, lambda candidate: candidate.predicted, POPULATION)
        self._has_dropped |= len(leaders) < len(self.population)
        self.population = list(dict.fromkeys([*leaders, *(c for c in self.population if c.seeded)]))

    def _reconsider(self) -> None:
        """Let the candidates that fell out of the population be made again."""
        self._known = self._spent | {candidate.identity for candidate in self.population}
        self._has_dropped, self._misses = False, 0

    def _neighbours(self) -> list[Candidate]:
        """Those that differ from the leader in one decision, and in any that had to follow it."""
        if not (leader := self.leader):
            return []
        decisions = leader.decisions
        return [
            candidate
            for candidate in self.population
            if candidate.sketch is leader.sketch
            and (
                candidate.parent == leader.key or sum(decisions.get(s.name) != s.decision for s in candidate.sites) == 1
            )
        ]


def best_by_model(search: EvolutionarySearch, count: int, deadline: float = NEVER) -> list[Candidate]:
    """What a search would measure first if its seeds had no privilege. There is one, however late, if any is valid."""
    for candidate in search.population:
        candidate.seeded = False
    search.evolve(UNMEASURED_WORK, 1, deadline)
    return search.pick(count)


def _marks(candidate: Candidate) -> list[Hashable]:
    return [candidate.sketch, candidate.fingerprint, *candidate.traits]


def _leaders(candidates: Iterable[Candidate], cost: Callable[[Candidate], float], count: int) -> list[Candidate]:
    """The cheapest, with a handicap for each better one of the same family, so that one does not crowd out the rest."""
    ahead: Counter[Hashable] = Counter()
    handicapped = []
    for candidate in sorted(candidates, key=cost):
        handicapped.append((cost(candidate) * (1 + CROWDING * ahead[candidate.family]), candidate))
        ahead[candidate.family] += 1
    return [candidate for _, candidate in sorted(handicapped, key=lambda pair: pair[0])[:count]]
