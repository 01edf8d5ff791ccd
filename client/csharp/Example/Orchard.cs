using System;

/// <summary>Apples fall down a grid, one in each of several games. A basket earns 1 for a catch, and -1 for a miss.</summary>
sealed class Orchard
{
    public const int Width = 7, Height = 6;
    private readonly int[] _apples, _baskets;
    private int _height = Height;

    public Orchard(int games, Random random)
    {
        (_apples, _baskets) = (new int[games], new int[games]);
        for (int game = 0; game < games; game++) (_apples[game], _baskets[game]) = (random.Next(Width), Width / 2);
    }

    public bool Over => _height == 0;

    /// <summary>For each game: how far to the right of the basket the apple is, and how high.</summary>
    public float[,] Observe()
    {
        var observations = new float[_apples.Length, 2];
        for (int game = 0; game < _apples.Length; game++)
            (observations[game, 0], observations[game, 1]) = (_apples[game] - _baskets[game], _height);
        return observations;
    }

    /// <summary>Moves each basket by -1, 0 or 1, and returns the rewards.</summary>
    public float[] Step(int[] moves)
    {
        _height--;
        var rewards = new float[moves.Length];
        for (int game = 0; game < moves.Length; game++)
        {
            _baskets[game] = Math.Clamp(_baskets[game] + moves[game], 0, Width - 1);
            if (Over) rewards[game] = _baskets[game] == _apples[game] ? 1 : -1;
        }
        return rewards;
    }
}
