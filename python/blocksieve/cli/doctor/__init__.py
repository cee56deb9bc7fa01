"""The parts of `blocksieve doctor`: gathering facts about the machine, and judging them."""
